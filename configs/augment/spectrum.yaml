# For log-mel frames.
_target_: hierloss.data.media.SpectrumMasks
bands: 0.15 # two ranges of up to this fraction of the bands are masked
warp: 0.09 # the maximum frequency warp; 0 if small differences of pitch matter
speed: 0.35 # the time warp strength within a clip; 0 if durations matter
