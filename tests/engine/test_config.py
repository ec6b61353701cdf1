"""`Loop` and `HierLossModule` take their arguments from one declaration."""

import inspect
from dataclasses import fields

import pytest

import hierloss as hl
from hierloss.engine import EngineConfig
from tests.engine import simple


@pytest.mark.parametrize(
    ("api", "extra_names"), [("Loop", ["scaler"]), ("HierLossModule", ["monitor", "compare_gradients_every"])]
)
def test_signature_lists_every_option(api, extra_names):
    parameters = inspect.signature(getattr(hl, api)).parameters
    assert [*parameters] == [option.name for option in fields(EngineConfig)] + extra_names
    assert parameters["policy"].default == "recompute"
    assert parameters["ema"].kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize("api", ["Loop", "HierLossModule"])
@pytest.mark.parametrize("name", [option.name for option in fields(EngineConfig)])
def test_every_option_rejects_wrong_type(api, name):
    arguments = {"model": simple.create_model(), "optimizer": simple.SGD, "levels": simple.create_levels()}
    with pytest.raises(hl.InputError, match=f"^{name} must be"):
        getattr(hl, api)(**arguments | {name: "invalid"})
