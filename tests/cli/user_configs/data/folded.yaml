_target_: user_components.Folded
path: ???
