"""Probes: calls of the model without side effects, which show what its outputs depend on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.overrides import TorchFunctionMode

from hierloss.core import rows, torch_internals
from hierloss.core.level import Level
from hierloss.core.rows import Rows
from hierloss.engine import random_state
from hierloss.engine.autograd_graph import get_storage_address
from hierloss.engine.gradient import losses
from hierloss.engine.gradient.model_runner import ModelRunner, is_norm_layer
from hierloss.engine.gradient.parameters import ParameterSubstitution
from hierloss.engine.gradient.temporal_runner import TemporalRunner
from hierloss.engine.plan.terms import Term
from hierloss.engine.state_snapshot import StateSnapshot
from hierloss.errors import InputError

type Shape = tuple[int, int]  # (clips, frames) of one probe call.
type BufferKey = tuple[nn.Module, str]
type ModelCall = Callable[[Rows], list[Tensor]]  # Maps frames to the per-frame values of each level.

_MAX_ROWS = 32
_MAX_CLIPS = 3
_MAX_FRAMES = 16
_NOISE_SAMPLE_COUNT = 10
_MAX_FROZEN_COPY_ELEMENTS = 2**20
_IN_PLACE_OPERATORS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def sample_predictions(runner: ModelRunner, levels: Sequence[Level]) -> dict[str, Tensor]:
    """Return one row of each level's predictions. A level that raises is omitted, and raises in the step."""
    batch = runner.batch

    def predict(shape: Shape, _: StateSnapshot) -> dict[str, Tensor]:
        outputs = _flatten_clips(runner.run_clips(_sample_frames(runner, shape)))
        row_count = shape[0] * shape[1]
        predictions = {}
        for level in levels:
            group_size = max(1, min(level.get_label_groups(batch.length).max_size, batch.length))
            # An aggregate may accept only the window length of a real step.
            for window_length in (row_count, group_size):
                index = torch.arange(window_length, device=batch.device)
                term = Term(0, np.zeros(1, int), index[:1], None, index, index[None] >= 0)
                with suppress(Exception):
                    values = losses.apply_readout(level, outputs, index % row_count)
                    predictions[level.name] = losses.apply_aggregate(level, values, term)[:1].detach()
                    break
        return predictions

    return _run_probe(runner, levels, predict, _get_probe_shapes(runner, 2))


def check_independence(runner: ModelRunner, levels: Sequence[Level], window: int | None) -> None:
    """Raise if the model's outputs depend on frames that they must not depend on.

    Those are other rows or, for a temporal model, other clips and the frames after its shortest `window`.
    For a temporal model without state, they include the frames before that window.
    """
    if window:
        _check_causality(runner, levels, window)
    rows_per_call = len(runner.batch.mask) if runner.is_temporal else runner.max_rows_per_call
    allows_mixing = any(getattr(module, "mixes_rows", False) is True for module in runner.modules)
    if not allows_mixing and (rows_per_call > 1 or runner.is_sharded):
        _check_row_independence(runner, levels)


def _check_causality(runner: ModelRunner, levels: Sequence[Level], window: int) -> None:
    is_stateless = not runner.signature.has_state
    remedy = "It needs policy='joint', or span='clip' on every level."

    def uses_future_frames(shape: Shape, snapshot: StateSnapshot) -> bool:
        is_later = (torch.arange(shape[1]) >= (window if shape[1] > window else shape[1] // 2)).expand(shape)
        masks = [is_later, ~is_later] if is_stateless else [is_later]
        return _depends_on_masked_frames(runner, levels, snapshot, masks)

    lengths = [length for length in (min(2 * window, runner.batch.length), window) if length > 1]
    shapes = [(clip_count, length) for length in lengths for clip_count in (1, len(runner.batch.mask))]
    if _run_probe(runner, levels, uses_future_frames, shapes, remedy):
        cause = "looks ahead, as a bidirectional layer does"
        if is_stateless:
            cause = "looks across frames and has no state"
        raise InputError(
            f"{type(runner.model).__name__} {cause}, so it cannot be cut into windows of {window} frames. "
            f"{remedy}"
        )


def _check_row_independence(runner: ModelRunner, levels: Sequence[Level]) -> None:
    def mixes_rows(shape: Shape, snapshot: StateSnapshot) -> bool:
        aperiodic = torch.tensor([index.bit_count() % 2 == 1 for index in range(shape[0])])
        mask = aperiodic[:, None].expand(shape)
        return _depends_on_masked_frames(runner, levels, snapshot, [mask, ~mask])

    shapes = _get_probe_shapes(runner, _MAX_CLIPS if runner.is_temporal else _MAX_ROWS)
    if _run_probe(runner, levels, mixes_rows, shapes, "To skip this check, set model.mixes_rows = True."):
        cause = (
            "one clip's outputs depend on other clips. Check for a layer without batch_first=True"
            if runner.is_temporal
            else "or in a readout, one row's outputs depend on other rows, which come from other clips. "
            "A model that looks across frames needs temporal=True"
        )
        raise InputError(
            f"In {type(runner.model).__name__}, {cause}. If the mixing is intended, set "
            "model.mixes_rows = True."
        )


def depends_on_padding(runner: TemporalRunner, levels: Sequence[Level]) -> bool:
    """Return whether padding changes the outputs of real frames, as it does through an unmasked BatchNorm."""
    device = runner.batch.device
    stride = runner.batch.stride

    def compare_outputs(shape: Shape, snapshot: StateSnapshot, truncate: bool) -> bool:
        frames = _sample_frames(runner, shape)
        real_length = max(shape[1] // 2, 1) * stride + 1
        mask = (torch.arange(shape[1] * stride, device=device) < real_length).expand(shape[0], -1)
        zero_padded = rows.map_tensors(lambda tensor: tensor * rows.unsqueeze_mask(mask, tensor), frames)
        for module in runner.modules:
            module.training = module in runner.batch_norms and module.training
        start = StateSnapshot([runner.model], [device], previous=snapshot)

        def call_model(inputs: Rows, stop: int | None = None) -> list[Tensor]:
            start.restore_state()
            inputs = rows.map_tensors(lambda tensor: tensor[:, :stop].clone(), inputs)
            outputs = runner.run_window(inputs, mask[:, :stop].clone(), None)[0]
            return [
                tensor[:, : -(-real_length // stride)].flatten(0, 1) for tensor in rows.get_tensors(outputs)
            ]

        random_states = random_state.get_random_states([device])
        expected = call_model(zero_padded, real_length) if truncate else call_model(frames)
        if random_state.find_advanced_generators(random_states, [device]):
            return False  # Padding shifts random numbers in any case.
        return _outputs_differ(expected, call_model(zero_padded))

    shapes = [(max(clips, 2), max(length, 4)) for clips, length in _get_probe_shapes(runner, _MAX_CLIPS)]
    shapes.append((shapes[1][0], 2 * shapes[1][1]))
    with suppress(Exception):
        return _run_probe(runner, levels, partial(compare_outputs, truncate=True), shapes)
    # The model accepts only some lengths. Change the contents of the padding in place of its length.
    compare_contents = partial(compare_outputs, truncate=False)
    return bool(runner.batch_norms) and _run_probe(runner, levels, compare_contents, shapes)


def _get_probe_shapes(runner: ModelRunner, max_clips: int) -> list[Shape]:
    """Return a small shape, and then the shapes of real calls, in case the model accepts only those."""
    clip_count = len(runner.batch.mask)
    length = runner.batch.length
    if runner.is_temporal:
        return [(min(max_clips, clip_count), min(length, _MAX_FRAMES)), (clip_count, length)]
    max_rows = min(runner.max_rows_per_call, int(runner.batch.mask.sum()))
    row_counts = [min(max_clips, max_rows), clip_count, max_rows]
    return [(max(count, 2), 1) for count in (row_counts[:1] if runner.is_sharded else row_counts)]


def _depends_on_masked_frames(
    runner: ModelRunner, levels: Sequence[Level], snapshot: StateSnapshot, masks: Sequence[Tensor]
) -> bool:
    """Return whether replacing the frames under any of `masks` changes the outputs of the other frames.

    Normalization layers may mix rows, and dropout adds noise, so both are disabled.
    """
    roots: list[nn.Module] = [runner.model, *levels]
    modules = [module for root in roots for module in root.modules()]
    device = runner.batch.device
    frames = _sample_frames(runner, (masks[0].shape[0], masks[0].shape[1]))
    input_masks = [mask.repeat_interleave(runner.batch.stride, 1).to(device) for mask in masks]
    variants = [rows.map_tensors(partial(_replace_frames, mask=mask), frames) for mask in input_masks]
    for module in modules:
        if is_norm_layer(module) or "Dropout" in type(module).__name__:
            module.training = False
    for norm in runner.batch_norms:
        if norm.running_mean is None:  # It uses batch statistics in eval mode too.
            norm.register_forward_hook(_bypass_module)

    def call_model(inputs: Rows, start: StateSnapshot | None = None) -> list[Tensor]:
        if start:
            start.restore_state()
        outputs = _flatten_clips(runner.run_clips(rows.map_tensors(torch.clone, inputs)))
        return [losses.apply_readout(level, outputs) for level in levels if _has_output(level, outputs)]

    random_states = random_state.get_random_states([device])
    call_model(frames)  # A layer may initialize itself from its first input.
    start = StateSnapshot(roots, [device], previous=snapshot)
    is_random = bool(random_state.find_advanced_generators(random_states, [device]))
    if is_random or _outputs_differ(call_model(frames, start), call_model(frames, start)):
        start.restore_state()
        for module in modules:
            module.training = False
        start = StateSnapshot(roots, [device], previous=snapshot)
    statistics = _find_running_statistics(modules, partial(call_model, start=start), frames, variants)
    start.restore_state()
    with _disable_running_statistics(statistics):
        start = StateSnapshot(roots, [device], previous=snapshot)
        expected = call_model(frames, start)
        random_states = random_state.get_random_states([device])
        call_from_start = partial(call_model, start=start)
        is_reproducible = not _outputs_differ(expected, call_from_start(frames))
        for variant, mask, input_mask in zip(variants, masks, input_masks, strict=True):
            other_rows = ~mask.flatten()
            if is_reproducible:
                actual = call_from_start(variant)
                if not random_state.find_advanced_generators(random_states, [device]):
                    if _outputs_differ(expected, actual, other_rows):
                        return True
                    continue
            elif _difference_exceeds_noise(call_from_start, frames, variant, other_rows):
                return True
            if not runner.is_sharded and _has_input_gradient(call_from_start, frames, input_mask, other_rows):
                return True
    return False


def _difference_exceeds_noise(call_model: ModelCall, frames: Rows, variant: Rows, row_mask: Tensor) -> bool:
    """Return whether `variant` changes the outputs in `row_mask` by much more than repeating a call does."""
    samples = [call_model(inputs) for _ in range(_NOISE_SAMPLE_COUNT) for inputs in (frames, variant)]
    for outputs in zip(*samples, strict=True):
        values = torch.stack(outputs).detach().float().unflatten(0, (-1, 2))  # [samples, 2, rows, ...]
        noise = (values.amax(0) - values.amin(0)).max()
        means = values.mean(0)
        is_above_noise = (means[0] - means[1])[row_mask].abs().max() > 2 * noise
        if is_above_noise and _outputs_differ(outputs[:1], outputs[1:2], row_mask):
            return True
    return False


def _has_input_gradient(call_model: ModelCall, frames: Rows, input_mask: Tensor, row_mask: Tensor) -> bool:
    """Return whether the outputs in `row_mask` have a gradient for the frames in `input_mask`.

    This needs no reproducible outputs. Return False if the model is not differentiable in its frames.
    """
    frames = rows.map_tensors(
        lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()), frames
    )
    leaves = [tensor for tensor in rows.get_tensors(frames) if tensor.requires_grad]
    with suppress(Exception), torch.enable_grad():
        outputs = [output[row_mask] for output in call_model(frames) if output.requires_grad]
        cotangents = [torch.randn_like(output) for output in outputs]
        grads = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
        return any(
            grad[input_mask].abs().max() > torch.finfo(grad.dtype).eps ** 0.5 * grad.abs().max()
            for grad in grads
        )
    return False


def _has_output(level: Level, outputs: Rows) -> bool:
    """Return False for a missing readout key. An auxiliary head may exist in training mode only."""
    return not isinstance(level.readout, str) or (
        not isinstance(outputs, Tensor) and level.readout in outputs
    )


def _find_running_statistics(
    modules: Sequence[nn.Module], call_model: ModelCall, frames: Rows, variants: Sequence[Rows]
) -> list[BufferKey]:
    """Return the buffers whose values after a call depend on its rows, but not on their order."""

    def get_buffers(inputs: Rows) -> dict[BufferKey, Tensor]:
        call_model(inputs)
        return {
            (module, name): buffer.detach().nan_to_num(0, 0, 0).flatten()
            for module in modules
            for name, buffer in torch_internals.get_direct_buffers(module)
            if buffer.is_floating_point() and buffer.layout == torch.strided
        }

    if not any(torch_internals.get_direct_buffers(module) for module in modules if not is_norm_layer(module)):
        return []
    expected = get_buffers(frames)
    statistics = {
        key: None
        for variant in variants
        for key, buffer in get_buffers(variant).items()
        if key in expected and not torch.equal(buffer, expected[key])
    }
    reordered = get_buffers(rows.map_tensors(lambda tensor: tensor.flip(0), frames)) if statistics else {}
    return [key for key in statistics if not _outputs_differ([expected[key]], [reordered[key]])]


@contextmanager
def _disable_running_statistics(statistics: Sequence[BufferKey]) -> Iterator[None]:
    """Keep `statistics` from carrying values between rows, while the rest of the model runs unchanged.

    Their modules are put in eval mode. Because a module may update them in eval mode too, writes to them
    are discarded, and a module without parameters is bypassed.
    """
    buffers = {(module, name): getattr(module, name) for module, name in statistics}
    with ExitStack() as stack:
        for module in {module for module, _ in statistics}:
            module.training = False
            if not isinstance(module, torch.jit.ScriptModule) and not [*module.parameters()]:
                stack.enter_context(module.register_forward_hook(_bypass_module))
        if statistics:
            hook = register_module_buffer_registration_hook(
                lambda module, name, _: buffers.get((module, name))
            )
            stack.enter_context(hook)
            stack.enter_context(_DiscardWrites([*buffers.values()]))
        yield


def _bypass_module(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """A forward hook that replaces the output of a shape-preserving module by its input."""
    preserves_shape = inputs and getattr(inputs[0], "shape", None) == getattr(output, "shape", ())
    return inputs[0].to(output.dtype) if preserves_shape else output


class _DiscardWrites(TorchFunctionMode):
    """Turns in-place operations on `tensors` and their views into no-ops."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        super().__init__()
        self._addresses = {*map(get_storage_address, tensors)} - {0}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and args and get_storage_address(args[0]) in self._addresses:
            return args[0]
        return func(*args, **(kwargs or {}))


def _outputs_differ(
    expected: Sequence[Tensor], actual: Sequence[Tensor], row_mask: Tensor | slice = slice(None)
) -> bool:
    """Return whether the rows in `row_mask` differ by more than rounding error."""
    for first, second in zip(expected, actual, strict=True):
        if first.is_floating_point() and first[row_mask].numel():
            first = first.nan_to_num(0, 0, 0)
            second = second.nan_to_num(0, 0, 0)
            tolerance = 200 * torch.finfo(first.dtype).eps * first.abs().max()
            if not first.is_cpu:  # Matrix products on a GPU may be less precise than their dtype.
                tolerance = tolerance + 0.01 * (first - first.mean(0)).abs().max()
            if (first - second)[row_mask].abs().max() > tolerance:
                return True
    return False


def _flatten_clips(outputs: Rows) -> Rows:
    return rows.map_tensors(lambda tensor: tensor.flatten(0, 1), outputs)


def _sample_frames(runner: ModelRunner, shape: Shape) -> Rows:
    """Return real frames of the batch for outputs of `shape`, or zeros on a rank without frames."""
    batch = runner.batch
    shape = shape[0], shape[1] * batch.stride
    real_rows = np.flatnonzero(batch.input_mask)
    if not len(real_rows):
        return rows.map_tensors(lambda tensor: tensor.new_zeros(*shape, *tensor.shape[1:]), batch.frames)
    sampled_rows = real_rows[np.linspace(0, len(real_rows) - 1, shape[0] * shape[1]).astype(int)]
    index = torch.from_numpy(sampled_rows).to(batch.device)
    return rows.map_tensors(lambda tensor: tensor[index].unflatten(0, shape), batch.frames)


def _replace_frames(frames: Tensor, mask: Tensor) -> Tensor:
    """Replace all frames under `mask` by one valid frame, which also changes their mean."""
    replacement = frames[~mask][-1]
    if (frames[mask] == replacement).all():
        replacement = replacement / 2 + 0.25 if frames.is_floating_point() else torch.zeros_like(replacement)
    return torch.where(rows.unsqueeze_mask(mask, frames), replacement, frames)


def _run_probe[T](
    runner: ModelRunner,
    levels: Sequence[Level],
    probe: Callable[[Shape, StateSnapshot], T],
    shapes: Sequence[Shape],
    remedy: str | None = None,
) -> T:
    """Return the result of `probe` for the first of `shapes` that the model accepts.

    The model runs on copies of its parameters, and its other state is restored afterwards. If every attempt
    raises, so does this function. With a `remedy`, an error that an ordinary call does not reproduce becomes
    an `InputError` that ends with that text.
    """
    device = runner.batch.device
    parameters = [] if runner.is_sharded else list(runner.model.parameters())
    tensors = (*parameters, *rows.get_tensors(runner.batch.frames))
    has_half_precision = any(tensor.dtype.itemsize == 2 for tensor in tensors)
    snapshot = StateSnapshot([runner.model, *levels], [device, *(p.device for p in parameters)])

    def try_shapes(function: Callable[[Shape, StateSnapshot], Any], like_training: bool) -> Any:
        keep_autocast = like_training or has_half_precision
        *first_shapes, last_shape = dict.fromkeys(shapes)

        def call_function(shape: Shape) -> Any:
            substitution = ParameterSubstitution(runner.model, parameters)
            precision = nullcontext() if keep_autocast else losses.disable_autocast(device)
            with snapshot, torch.set_grad_enabled(like_training), precision:
                try:
                    return substitution.call_with_values(
                        [*map(_copy_parameter, parameters)], function, shape, snapshot
                    )
                finally:
                    torch.clear_autocast_cache()

        for shape in first_shapes:
            with suppress(Exception):
                return call_function(shape)
        return call_function(last_shape)

    def call_model(shape: Shape, _: StateSnapshot) -> None:
        outputs = _flatten_clips(runner.run_clips(_sample_frames(runner, shape)))
        for level in levels:
            losses.apply_readout(level, outputs)

    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        with suppress(Exception):
            return try_shapes(probe, like_training=False)
        try:
            return try_shapes(probe, like_training=True)  # The model may need gradients or autocast.
        except Exception as error:
            if remedy is None:
                raise
            probe_error = error
        try_shapes(call_model, like_training=True)  # Raises the model's own error, if it has one.
    raise InputError(
        f"{type(runner.model).__name__} raised {probe_error!r} when it was called with altered frames, so "
        f"hierloss cannot check which frames its outputs depend on. {remedy}"
    ) from probe_error


def _copy_parameter(parameter: nn.Parameter) -> nn.Parameter:
    is_large_constant = not parameter.requires_grad and parameter.numel() > _MAX_FROZEN_COPY_ELEMENTS
    if type(parameter) is not nn.Parameter or is_large_constant:
        return parameter
    value = parameter.detach().clone()
    if parameter.requires_grad and not value.any():  # A zero-initialized gate would hide its branch.
        value = torch.rand_like(value)
    copy = nn.Parameter(value, parameter.requires_grad)
    vars(copy).update(vars(parameter))
    return copy
