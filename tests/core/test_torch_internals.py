"""Training gives the same result when torch has none of the private names that speed it up."""

import ast
import re
from pathlib import Path

import pytest
import torch

import hierloss
from hierloss.core import torch_internals
from tests.engine import problems, reference
from tests.engine.problems import POLICIES, assert_same


@pytest.fixture
def public_api_only(monkeypatch):
    cached = [value for value in vars(torch_internals).values() if hasattr(value, "cache_clear")]
    for function in cached:
        function.cache_clear()
    monkeypatch.setattr(torch_internals, "_get_torch_attribute", lambda path: None)
    monkeypatch.setattr(torch_internals, "get_saved_attribute_names", lambda node_type: [])
    yield
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize("temporal", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_public_api_fallbacks_match_reference(policy, temporal, public_api_only):
    expected, actual = (problems.create_problem(3, temporal=temporal, buffers=True) for _ in range(2))
    assert_same(actual.train(policy, chunk_rows=4), reference.train(expected, policy))
    assert_same(actual.get_weights(), expected.get_weights())
    assert not (torch_internals.can_read_saved_tensors() or torch_internals.get_non_finite_kernel())


def test_installed_torch_has_all_private_functions():
    assert (
        torch_internals.can_read_saved_tensors()
        and torch_internals.get_non_finite_kernel()
        and torch_internals._get_backward_function()
    )
    assert torch_internals._matches_public_adam()


@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "lr": torch.tensor(0.1)}])
def test_direct_fused_adam_is_bitwise_equal_to_step(optimizer_type, options):
    results = []
    for uses_internals in (False, True):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(size)) for size in (3, 40, 5)]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "betas": (0.5, 0.9)}]
        optimizer = optimizer_type(groups, weight_decay=0.1, fused=True, **options)
        step = torch_internals.get_fused_adam_step(optimizer) if uses_internals else optimizer.step
        for step_index in range(9):
            for i, weight in enumerate(weights):
                weight.grad = torch.randn_like(weight) if step_index % (i + 2) else None
            step()
        results.append((weights, [weight._version for weight in weights], optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_engine_uses_no_external_private_names():
    for file in (Path(hierloss.__file__).parent / "engine").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                assert not any(re.match("_[a-z]", part) for name in names for part in name.split(".")), file
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and "__" not in node.attr:
                assert ast.unparse(node.value) in ("self", "previous", "super()"), (file, node.attr)


def test_compiled_package_uses_private_torch_in_one_module():
    for file in (Path(hierloss.__file__).parent / "compiled").glob("*.py"):
        results = re.findall(
            r"torch(?:\.\w+)*\._[a-zA-Z]\w*|torch\.fx\.experimental", file.read_text("utf-8")
        )
        assert bool(results) == (file.name == "torch_internals.py"), file


def test_compiled_package_imports_no_engine_stage():
    allowed_modules = {"backend_interface", "autograd_graph", "random_state", "state_snapshot"}
    for file in (Path(hierloss.__file__).parent / "compiled").glob("*.py"):
        imported_modules = re.findall(r"from hierloss\.engine(?:\.| import )(\w+)", file.read_text("utf-8"))
        assert {*imported_modules} <= allowed_modules, file
