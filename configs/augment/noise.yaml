_target_: hierloss.data.Noise
std: 0.2 # times the standard deviation of each clip's values
