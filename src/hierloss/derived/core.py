"""``Derived``: a function of parameters that behaves like a tensor."""

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from hierloss.derived import integer_buffers
from hierloss.derived.tensor_like import ReadOnlyTensor, TensorLike
from hierloss.engine.autograd_graph import get_leaf_tensors
from hierloss.errors import InputError

# Function.forward disables forward-mode differentiation, and no_grad does not. Without this private flag,
# every use under no_grad would search the call stack, which doubles its cost.
_is_forward_mode_enabled = getattr(torch._C, "_is_fwd_grad_enabled", lambda: False)


class Derived(TensorLike):
    """The value of ``fn(*sources)``, recomputed on every use.

    Assign it to a module attribute and use it as a tensor. The module then registers ``sources``, and no
    autograd graph outlives a step. ``d()`` returns the value as a ``torch.Tensor``.

    Args:
        fn: A function or module that returns one tensor. The constructor calls it once, to validate it.
        sources: The arguments of ``fn``. A ``Parameter`` is shared, and a floating tensor is copied into a
            new ``Parameter``. Another ``Derived`` is evaluated first. An ``nn.Buffer``, or an integer or
            Boolean tensor, is registered as a buffer.

    Example:
        >>> scale = Derived(torch.exp, torch.zeros(1))
        >>> (3 * scale).item()
        3.0
    """

    def __init__(self, fn: Callable[..., Tensor], *sources: "Tensor | Derived") -> None:
        super().__init__()
        if not callable(fn) or isinstance(fn, Derived):
            raise InputError(f"fn must be a function of the sources, got a {type(fn).__name__}")
        if not sources:
            raise InputError("sources must contain at least one tensor: write Derived(fn, tensor, ...)")
        if all(_is_non_floating_tensor(source) for source in sources):
            raise InputError(
                f"sources must contain a floating tensor to train, got {sources}: write 1.0, not 1"
            )
        self.fn = fn
        self._source_names = tuple(f"source{index}" for index in range(len(sources)))
        self._integer_dtypes: dict[str, torch.dtype] = {}  # The original dtype of each encoded source.
        for name, source in zip(self._source_names, sources, strict=True):
            if _is_integer_constant(source):
                self._integer_dtypes[name] = source.dtype
                digits = integer_buffers.encode_integers(source, source.dtype)
                source = nn.Buffer(digits, persistent=getattr(source, "persistent", True))
            setattr(self, name, _convert_source(source))
        if self._integer_dtypes:
            self.register_state_dict_post_hook(integer_buffers.decode_state_dict)
            self.register_load_state_dict_pre_hook(integer_buffers.encode_state_dict)
        self._validate_fn()

    @property
    def sources(self) -> tuple[Any, ...]:
        """The parameters, buffers and other ``Derived`` values that are passed to ``fn``."""
        return tuple(
            self._get_source(name).as_subclass(ReadOnlyTensor)
            if name in self._integer_dtypes
            else self._get_source(name)
            for name in self._source_names
        )

    def forward(self) -> Tensor:
        if not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._check_not_function_argument()
        sources = [self._get_source(name) for name in self._source_names]
        return self.fn(*[source.forward() if isinstance(source, Derived) else source for source in sources])

    def extra_repr(self) -> str:
        return "" if isinstance(self.fn, nn.Module) else getattr(self.fn, "__name__", repr(self.fn))

    def _get_source(self, name: str) -> Any:
        """Look up the source ``name``, which ``functional_call``, FSDP or ``.to()`` may have replaced."""
        source = getattr(self, name)
        if name in self._integer_dtypes:
            return integer_buffers.decode_integers(source, self._integer_dtypes[name])
        return source

    def _validate_fn(self) -> None:
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            value = self.forward()
        if not isinstance(value, Tensor):
            raise InputError(f"fn must return one tensor, got a {type(value).__name__}")
        parameter_ids = {id(parameter) for parameter in self.parameters()}
        for leaf in get_leaf_tensors(value.grad_fn):
            if id(leaf) not in parameter_ids:
                raise InputError(
                    f"fn uses a trainable tensor of shape {tuple(leaf.shape)} that is not among its sources. "
                    "A copy of the model, or a snapshot of its parameters, would still use the original. "
                    "Pass the tensor as a source: Derived(lambda a, b: ..., self.a, self.b)"
                )

    def _check_not_function_argument(self) -> None:
        """Raise if ``self`` is an argument of ``autograd.Function.apply``, which tracks only tensors."""
        if _is_forward_mode_enabled() or torch.is_inference_mode_enabled():
            return
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if (
                any(argument is self for argument in _get_forward_arguments(frame))
                and _is_function_forward(frame.f_code)
                and any(parameter.requires_grad for parameter in self.parameters())
            ):
                raise InputError("autograd.Function.apply(d) would lose the gradient of a Derived: pass d()")
            frame = frame.f_back


def _get_forward_arguments(frame: FrameType) -> list[object]:
    """Return the arguments of ``frame`` if its signature is that of ``Function.forward``, or else ``[]``."""
    if frame.f_code.co_name != "forward" and frame.f_code.co_varnames[:1] != ("ctx",):
        return []
    names, varargs_name, _, values = inspect.getargvalues(frame)
    return [*map(values.get, names), *(values.get(varargs_name, ()) if varargs_name else ())]


def _is_function_forward(code: CodeType, base_class: type[Function] = Function) -> bool:
    """Return whether ``code`` is the ``forward`` of ``base_class`` or of a subclass.

    ``CheckpointFunction`` is excluded, because it calls its function again with gradients enabled.
    """
    forward_code = getattr(inspect.unwrap(base_class.forward), "__code__", None)
    if base_class is not CheckpointFunction and forward_code is code:
        return True
    return any(_is_function_forward(code, subclass) for subclass in base_class.__subclasses__())


def _is_integer_constant(source: object) -> TypeGuard[Tensor]:
    """Return whether ``source`` is an integer tensor, other than a scalar buffer such as a step counter."""
    is_counter = isinstance(source, nn.Buffer) and source.dim() == 0
    return _is_non_floating_tensor(source) and source.dtype != torch.bool and not is_counter


def _is_non_floating_tensor(source: Any) -> TypeGuard[Tensor]:
    return type(source) in (Tensor, ReadOnlyTensor) and not (
        source.is_floating_point() or source.is_complex()
    )


def _convert_source(source: object) -> Tensor | Derived:
    """Return ``source`` as a ``Parameter``, a ``Buffer`` or a ``Derived``."""
    if isinstance(source, nn.Parameter | Derived):
        return source
    if not isinstance(source, Tensor):
        raise InputError(f"a source must be a tensor, a Parameter or a Derived, got {source!r}")
    if source.grad_fn is not None:
        raise InputError(
            f"a source must not be computed from a parameter, got a tensor with {source.grad_fn.name()}. "
            "Pass the parameter and move the computation into fn, or .detach() it to create a new parameter"
        )
    if isinstance(source, nn.Buffer):
        return source
    if source.is_floating_point() or source.is_complex():
        return nn.Parameter(source.detach().clone())
    return nn.Buffer(source.clone())
