"""``repair``: conversion of the tensors that a constructor computes from parameters to ``Derived`` values."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions.utils import lazy_property

from hierloss.derived.core import Derived
from hierloss.derived.recorder import CallRecorder
from hierloss.derived.replay import RecordedInput, Replay, sort_dependencies
from hierloss.diagnosis.attribute_usage import AttributeUsage
from hierloss.diagnosis.attributes import (
    Attribute,
    is_distribution,
    iter_attributes,
    iter_distribution_values,
    iter_nested_values,
)
from hierloss.diagnosis.finding import DISTRIBUTION_FIX
from hierloss.diagnosis.model_check import get_non_leaf_tensors
from hierloss.engine.autograd_graph import get_leaf_tensors
from hierloss.errors import InputError


def repair[ModuleT: nn.Module](build: Callable[[], ModuleT]) -> ModuleT:
    """Build a model, and replace each tensor that it computed from a parameter with a :class:`Derived`.

    The torch calls in ``build`` are recorded. Each attribute with a ``grad_fn`` becomes a replay of the calls
    that computed it, after a check that the replay gives the same value and gradient. Attributes that a
    forward pass or a hook assigns are not modified. Create the optimizer afterwards.

    Args:
        build: A function without arguments that constructs the model, such as ``lambda: Model(config)``.

    Raises:
        InputError: If an attribute cannot be replayed. The message names the attribute.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(
            f"build must construct the model, as in repair(lambda: Model(...)), got a {type(build).__name__}"
        )
    with torch.enable_grad(), CallRecorder() as recorder:
        model = build()
    if not isinstance(model, nn.Module):
        raise InputError(f"build must return an nn.Module, got a {type(model).__name__}")

    usage = AttributeUsage(model)
    converter = _TensorConverter(recorder, model)
    for attribute in [attribute for attribute in iter_attributes(model) if not usage.is_assigned(attribute)]:
        _check_distributions(attribute)
        # A tensor inside another object cannot be replaced, so its conversion raises an error.
        if get_non_leaf_tensors(attribute, include_objects=usage.is_read(attribute)):
            try:
                replacement = converter.convert_value(attribute.value)
            except (RuntimeError, InputError) as error:
                raise InputError(
                    f"repair cannot replay `{attribute.path}`: {error}. Define it as an hl.Derived explicitly"
                ) from error
            delattr(attribute.owner, attribute.name)
            setattr(attribute.owner, attribute.name, replacement)
    for attribute in list(iter_attributes(model)):
        if isinstance(attribute.value, Tensor) and attribute.value in converter.parameter_by_plain_leaf:
            setattr(attribute.owner, attribute.name, converter.parameter_by_plain_leaf[attribute.value])
    if any(parameter.is_meta for parameter in model.parameters()):
        names_by_parameter = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names_by_parameter[parameter].append(name)
        model.register_load_state_dict_post_hook(partial(_tie_parameters, list(names_by_parameter.values())))
    return model


def _check_distributions(attribute: Attribute) -> None:
    """Raise if a distribution in ``attribute`` stores, or will cache, a tensor computed from a parameter."""
    for path, item in iter_nested_values(attribute.path, attribute.value, include_objects=True):
        if is_distribution(item):
            values = [item, *(value for _, value in iter_distribution_values(path, item))]
            tensors = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
            has_cache = any(map(_has_lazy_property, filter(is_distribution, values)))
            if any(has_cache or not tensor.is_leaf for tensor in tensors):
                raise InputError(f"repair cannot replay `{path}`: {DISTRIBUTION_FIX}")


def _has_lazy_property(distribution: object) -> bool:
    """Return whether ``distribution`` caches a value on first use, such as ``probs`` from ``logits``."""
    members = inspect.getmembers_static(type(distribution))
    return any(isinstance(member, lazy_property) for _, member in members)


class _TensorConverter:
    """Converts the recorded tensors of ``model``. A tensor with several references gets one ``Derived``."""

    def __init__(self, recorder: CallRecorder, model: nn.Module) -> None:
        self.parameter_by_plain_leaf: dict[Tensor, nn.Parameter] = {}
        self._recorder = recorder
        self._buffers = set(model.buffers())
        self._derived_by_tensor: dict[Tensor, Derived] = {}

    def convert_value(self, value: object) -> nn.Module:
        if isinstance(value, list | tuple):
            return nn.ModuleList(map(self.convert_value, value))
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return nn.ModuleDict({key: self.convert_value(item) for key, item in value.items()})
        if not isinstance(value, Tensor) or value.grad_fn is None:
            raise InputError(
                "only derived tensors, and lists, tuples and string-keyed dicts of them, can be converted, "
                f"got a {type(value).__name__}"
            )
        if value not in self._derived_by_tensor:
            self._derived_by_tensor[value] = self._create_derived(value)
        return self._derived_by_tensor[value]

    def _create_derived(self, tensor: Tensor) -> Derived:
        recorder = self._recorder
        if tensor not in recorder.call_by_tensor:
            raise InputError("it was computed outside build(), or by a custom autograd.Function")
        calls, inputs = sort_dependencies(recorder.call_by_tensor[tensor])
        conversions = [
            conversion for conversion in recorder.conversions if conversion.may_affect_control_flow
        ]
        conversions += filter(None, map(recorder.conversion_by_call.get, calls))
        if conversions:
            raise InputError(
                f"it may depend on a parameter value that {conversions[0].operation} converted to a Python "
                "value, which a replay would keep constant. Use tensor operations there, such as .detach() "
                "or torch.where"
            )
        derived = Derived(Replay(calls, inputs), *map(self._create_source, inputs))
        self._verify_replay(derived, tensor)
        return derived

    def _verify_replay(self, derived: Derived, expected: Tensor) -> None:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            random_state = torch.get_rng_state()
            if expected.is_meta:
                _replay_on_cpu(derived)
            actual = derived()
            if not torch.equal(random_state, torch.get_rng_state()):
                raise InputError("it depends on a random operation")
            if expected.is_meta:
                return
            if not _is_close(actual, expected):
                raise InputError(
                    "the replay gives a different value, so a source may have changed after its use"
                )
            if not self._has_same_gradient(actual, expected):
                raise InputError("the replay gives a different gradient")

    def _has_same_gradient(self, actual: Tensor, expected: Tensor) -> bool:
        leaves = [leaf for leaf in get_leaf_tensors(expected.grad_fn) if leaf.requires_grad]
        parameters = [self.parameter_by_plain_leaf.get(leaf, leaf) for leaf in leaves]
        if set(parameters) != set(get_leaf_tensors(actual.grad_fn)):
            return False
        output_gradient = torch.randn(expected.shape).to(expected)
        try:
            expected_gradients = torch.autograd.grad(expected, leaves, output_gradient, retain_graph=True)
        except RuntimeError:  # The constructor modified a saved tensor, or froze every leaf.
            return True
        return all(
            map(_is_close, torch.autograd.grad(actual, parameters, output_gradient), expected_gradients)
        )

    def _create_source(self, recorded_input: RecordedInput) -> Tensor:
        tensor = recorded_input.tensor
        if (constant_value := recorded_input.constant_value) is not None:
            is_model_buffer = tensor in self._buffers and not (tensor.requires_grad or tensor.is_meta)
            # An unchanged buffer of the model shares its storage with the source.
            return nn.Buffer(
                tensor if is_model_buffer and torch.equal(tensor, constant_value) else constant_value
            )
        if isinstance(tensor, nn.Parameter):
            return tensor
        return self.parameter_by_plain_leaf.setdefault(tensor, nn.Parameter(tensor.detach()))


def _replay_on_cpu(derived: Derived) -> None:
    """Run ``derived.fn`` on CPU zeros, since random operations on the meta device use no generator."""
    with torch.device("cpu"), contextlib.suppress(RuntimeError):  # Zero is outside some functions' domains.
        derived.fn(*(torch.zeros(source.shape, dtype=source.dtype) for source in derived.sources))


def _tie_parameters(name_groups: list[list[str]], model: nn.Module, incompatible_keys: object) -> None:
    """Share one parameter within each of ``name_groups``. ``assign=True`` and ``to_empty`` untie them."""
    for first_name, *other_names in name_groups:
        for other_name in other_names:
            module_path, _, name = other_name.rpartition(".")
            model.get_submodule(module_path).register_parameter(name, model.get_parameter(first_name))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    is_comparable = actual.shape == expected.shape and actual.dtype == expected.dtype
    return is_comparable and torch.allclose(actual, expected, equal_nan=True)
