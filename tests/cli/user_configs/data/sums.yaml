_target_: user_components.Sums
size: 20
