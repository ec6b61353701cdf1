_target_: user_components.Net
fault: null
