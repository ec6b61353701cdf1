"""`Communicator`, which sends every message between ranks. A single process sends none.

Each batch has these messages, in this order:

1. `reduce_label_counts`, so that all ranks plan the same steps. For the first batch of a sharded model,
   `check_errors_before_probe` precedes it.
2. `reduce_gradient`, once for each gradient of each step, including replayed steps. All these messages have
   the same size. With `accumulate` or `combine`, a step has one gradient per level, and a combined one.
3. `reduce_losses_and_buffers`. Large buffers need one more broadcast.

An error never changes this order. `defer_errors` stores it, the rank's next message carries an error flag,
and all ranks raise when they receive that flag.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from hierloss.core.groups import FloatArray
from hierloss.engine.gradient.parameters import Gradient
from hierloss.engine.update import gloo
from hierloss.engine.update.buffers import BufferPacker, copy_from_flat, get_persistent_buffers
from hierloss.engine.update.shards import is_shard
from hierloss.errors import OtherRankError


def get_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class Communicator:
    """Runs the collectives of the engine on the default process group.

    Args:
        flag_count: The number of flags in each `reduce_gradient` message.

    Attributes:
        world_size: The number of ranks, as of `start_batch`.
    """

    def __init__(self, flag_count: int) -> None:
        self.world_size = 1
        self._flag_count = flag_count
        self._count_capacity = 1  # The number of frames in the next `reduce_label_counts` message.
        self._is_synchronized = False
        self._is_sharded = False
        self._defers_errors = False
        self._deferred_error: Exception | None = None

    @property
    def has_deferred_error(self) -> bool:
        """Whether this rank has failed, and must skip its work until the next message raises."""
        return self._deferred_error is not None

    def start_batch(self) -> None:
        self.world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._deferred_error = None
        self._defers_errors = self.world_size > 1

    def synchronize_modules(
        self, device: torch.device, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        """Send later messages from `device`. The first call also broadcasts the tensors of rank 0."""
        self._device = device
        if self._is_synchronized:
            return
        gloo.set_batch_scheduling()
        gloo.register_exit_delay()
        tensors: list[Tensor] = [p for root in roots for p in root.parameters()]
        tensors += [
            p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        tensors += [buffer for _, buffer in get_persistent_buffers(roots)]
        self._is_sharded = any(map(is_shard, tensors))
        tensors = [tensor for tensor in dict.fromkeys(tensors) if not is_shard(tensor)]
        for tensor in tensors:
            if tensor.is_cpu and tensor.is_shared():  # After `spawn`, all ranks would update the same memory.
                tensor.data = tensor.data.clone()
        self._broadcast_tensors(tensors)
        self._is_synchronized = True

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Store an exception from the block until the next message. A single process raises immediately."""
        try:
            yield
        except Exception as error:
            if not self._defers_errors:  # Also False for the exception that all ranks are raising.
                raise
            self._deferred_error = error

    def check_errors_before_probe(self) -> None:
        """Raise on all ranks if one has failed, because all must call a sharded model together."""
        if self._is_sharded:
            self._reduce_array(np.zeros(0))

    def reduce_label_counts(
        self, length: int, count_labels: Callable[[int], FloatArray], is_new_signature: bool
    ) -> tuple[FloatArray, bool]:
        """Return the label counts summed over ranks, and whether `is_new_signature` on any rank.

        Args:
            length: The number of frames on this rank. An increase may take a second message.
            count_labels: Maps a number of frames to this rank's counts for that many frames.
            is_new_signature: Whether this rank has not yet trained on a batch with this signature.
        """
        lengths = np.zeros(self.world_size)
        lengths[get_rank()] = length
        while True:
            capacity = self._count_capacity
            counts = count_labels(capacity)
            sums = self._reduce_array(np.concatenate([[is_new_signature], lengths, counts.ravel()]))
            max_length = int(sums[1 : 1 + self.world_size].max())
            self._count_capacity = max(capacity // 2, 2 ** max_length.bit_length())
            if max_length <= capacity:
                self._defers_errors = not self._is_sharded  # FSDP's collectives cannot carry the error flag.
                return sums[1 + self.world_size :].reshape(counts.shape)[..., :max_length], bool(sums[0])

    def reduce_gradient(
        self, parameters: Sequence[Tensor], gradient: Gradient, flags: Sequence[bool] = ()
    ) -> tuple[Gradient, list[bool]]:
        """Return the sum of `gradient` over ranks, and the logical OR of each of `flags` (default: False).

        An entry is None if it is None on all ranks.
        """
        indices = [index for index, parameter in enumerate(parameters) if not is_shard(parameter)]
        grads = [gradient[index] for index in indices]
        dense_grads = [
            torch.zeros_like(parameters[index]) if grad is None else grad.to_dense()
            for index, grad in zip(indices, grads, strict=True)
        ]
        is_dense = [grad is not None and not grad.is_sparse for grad in grads]
        is_sparse = [grad is not None and grad.is_sparse for grad in grads]
        header = [self.has_deferred_error, *(flags or [False] * self._flag_count), *is_dense, *is_sparse]
        dtype = reduce(torch.promote_types, {p.dtype for p in parameters}, torch.float32)
        chunks = [*dense_grads, torch.tensor(header, dtype=dtype, device=self._device)]
        message = torch.cat([chunk.reshape(-1) for chunk in chunks])
        dist.all_reduce(message)
        *sums, header_sum = message.split([chunk.numel() for chunk in chunks])
        has_failed, *header = header_sum.bool().tolist()
        if has_failed:
            self._raise_deferred_error()
        is_dense = header[self._flag_count : self._flag_count + len(indices)]
        is_sparse = header[self._flag_count + len(indices) :]

        # FSDP has averaged the sharded gradients, but the losses are already weighted for a sum.
        reduced = [
            grad.mul_(self.world_size) if grad is not None and is_shard(grad) else grad for grad in gradient
        ]
        for index, grad, total, dense, sparse in zip(
            indices, dense_grads, sums, is_dense, is_sparse, strict=True
        ):
            if dense or sparse:  # Reuse the tensor, because fused optimizers rely on its memory format.
                grad.copy_((total if grad.is_complex() else total.real).view(grad.shape))
                reduced[index] = grad if dense else grad.to_sparse(1)
        return reduced, header[: self._flag_count]

    def reduce_losses_and_buffers(
        self, values: Sequence[float], roots: Sequence[nn.Module], frame_count: int
    ) -> list[float]:
        """Return the sums of `values` over ranks, and synchronize the buffers of `roots`.

        `frame_count` is the weight of this rank's running statistics.
        """
        packer = BufferPacker(roots, frame_count, is_global_zero=get_rank() == 0)
        sums = self._reduce_array(np.concatenate([values, packer.pack_buffers()]))
        packer.unpack_buffers(sums[len(values) :])
        self._broadcast_tensors(packer.large_buffers)
        return sums[: len(values)].tolist()

    def _reduce_array(self, values: FloatArray) -> FloatArray:
        message = torch.from_numpy(np.append(values, self.has_deferred_error)).to(self._device)
        dist.all_reduce(message)
        sums = message.numpy(force=True)
        if sums[-1]:
            self._raise_deferred_error()
        return sums[:-1]

    def _raise_deferred_error(self) -> None:
        error = self._deferred_error
        self._deferred_error = None
        self._defers_errors = False
        raise error or OtherRankError(
            "Another rank failed on its part of this batch; see the error of that rank."
        )

    def _broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            group = [tensor.data for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in group]).to(self._device)
            dist.broadcast(flat.view(torch.uint8), 0)
            copy_from_flat(flat, group)
