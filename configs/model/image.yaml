# The default for data=video: a small network that needs no download. model=timm is usually better.
_target_: hierloss.models.ImageNetwork
channels: [16, 32, 64]
