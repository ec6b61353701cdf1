# For images. All frames of a clip get the same transform.
_target_: hierloss.data.media.Jitter
light: 0.2 # the maximum change in brightness and contrast
shift: 0.06 # the maximum translation, as a fraction of the image size
flip: null # whether to mirror half of the clips; null is true if a level has totals
