import pytest
import timm
import torch

import hierloss as hl
from hierloss.models import Timm

DEFAULT_FRAME_SHAPE = (3, 126, 224)  # A 16:9 video at the default data.size.


@pytest.mark.parametrize("name", ["dla46_c", "rdnet_tiny", "test_vit", "test_resnet", "halonet26t"])
def test_backbone_trains_at_the_default_frame_size_with_frozen_first_stages(name):
    with torch.device("meta"):  # Checks shapes without computing.
        model = Timm(DEFAULT_FRAME_SHAPE, 2, name=name, restored=True)
        outputs = model(torch.rand(2, *DEFAULT_FRAME_SHAPE))
    outputs.sum().backward()
    assert outputs.shape == (2, 2)
    assert {parameter.grad is None for parameter in model.backbone.parameters()} == {False, True}


def test_supported_frame_size_reaches_the_backbone_unchanged():
    model = Timm((3, 30, 50), 1, name="test_resnet", pretrained=False).eval()
    frames = torch.rand(2, 3, 30, 50)
    inputs = []
    model.backbone.conv1.register_forward_pre_hook(lambda module, args: inputs.extend(args))
    model(frames)
    config = timm.get_pretrained_cfg("test_resnet")
    mean, std = torch.tensor([config.mean, config.std])[..., None, None]
    torch.testing.assert_close(inputs[0], (frames - mean) / std)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "no_such_network"}, "model.name=no_such_network"),
        ({"name": "test_resnet", "options": {"no_such_option": 1}}, "model.options=.*no_such_option"),
        ({"name": "test_resnet", "options": {"global_pool": ""}}, "Change model.name or model.options"),
        ({"name": "test_resnet", "freeze": ["no_such_layer"]}, "freeze must be"),
    ],
)
def test_invalid_argument_raises_with_its_option(arguments, message):
    with pytest.raises(hl.InputError, match=message):
        Timm((3, 32, 32), 1, pretrained=False, **arguments)
