"""Optimized plain-PyTorch training loops with fused Adam: the baselines for `scripts/benchmark.py`."""

from collections.abc import Callable
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.func import functional_call

import hierloss as hl

UpdateFunction = Callable[..., None]
RecurrentState = Tensor | tuple[Tensor, ...] | None


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-3, fused=True)


class _WindowResult(NamedTuple):
    input_state: tuple[Tensor, ...]
    output: Tensor
    output_state: tuple[Tensor, ...]


class BaselineLoop:
    """Plain-PyTorch equivalent of `hl.Loop` for a frame level and a summed clip level.

    `recompute` uses one batched forward pass for the clip loss. `snapshot` uses cloned parameters and
    `retain_graph`. In distributed training, all ranks must have equal label counts in every step.
    """

    def __init__(self, model: nn.Module, policy: str, span: int, scaler: GradScaler | None = None) -> None:
        self.model = model
        self.policy = policy
        self.span = span
        self.scaler = scaler
        self.optimizer = create_optimizer(model)
        self.parameters = dict(model.named_parameters())
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1

    def step(self, batch: hl.Clips, update_parameters: UpdateFunction | None = None) -> None:
        """Train on `batch`. `update_parameters(loss)` replaces the backward pass and the optimizer step."""
        train_batch = self._train_temporal if self.span > 1 else self._train_stateless
        train_batch(batch, update_parameters or self._update_parameters)

    def _update_parameters(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.optimizer.zero_grad()
        (self.scaler.scale(loss) if self.scaler else loss).backward(retain_graph=retain_graph)
        if self.world_size > 1:
            gradients = [parameter.grad for parameter in self.parameters.values()]
            flat_gradients = nn.utils.parameters_to_vector(gradients)
            dist.all_reduce(flat_gradients)
            nn.utils.vector_to_parameters(flat_gradients / self.world_size, gradients)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def _forward_with_snapshot(self, *arguments: object) -> Tensor:
        snapshot = {name: parameter.clone() for name, parameter in self.parameters.items()}
        return functional_call(self.model, snapshot, arguments)

    def _train_stateless(self, batch: hl.Clips, update_parameters: UpdateFunction) -> None:
        frames = batch.frames
        targets = batch.targets["frame"]
        label_mask = batch.labelled["frame"] if batch.labelled else None
        length = frames.shape[1]
        labelled_indices = range(length) if label_mask is None else label_mask.any(0).nonzero()[:, 0].tolist()

        def compute_outputs(model: Callable[[Tensor], Tensor], start: int, stop: int | None) -> Tensor:
            window = frames[:, start:stop]
            if batch.mask is None:
                return model(window.flatten(0, 1)).view(*window.shape[:2], 1)
            window_mask = batch.mask[:, start:stop]
            output = model(window[window_mask])
            return output.new_zeros(*window_mask.shape, 1).index_put((window_mask,), output)

        if self.policy == "joint":
            update_parameters(_compute_joint_loss(compute_outputs(self.model, 0, None), batch))
            return
        if self.policy == "recompute":
            for index in labelled_indices:
                rows = slice(None) if label_mask is None else label_mask[:, index]
                update_parameters(F.mse_loss(self.model(frames[rows, index]), targets[rows, index]))
            update_parameters(F.mse_loss(compute_outputs(self.model, 0, None).sum(1), batch.targets["clip"]))
            return
        output_sum = 0
        start = 0
        for index in labelled_indices:
            if label_mask is None:
                output = self._forward_with_snapshot(frames[:, index])
                output_sum = output_sum + output
                loss = F.mse_loss(output, targets[:, index])
            else:
                output = compute_outputs(self._forward_with_snapshot, start, index + 1)
                rows = label_mask[:, index]
                output_sum = output_sum + output.sum(1)
                loss = F.mse_loss(output[rows, -1], targets[rows, index])
            update_parameters(loss, retain_graph=True)
            start = index + 1
        if start < length:
            output_sum = output_sum + compute_outputs(self.model, start, None).sum(1)
        update_parameters(F.mse_loss(output_sum, batch.targets["clip"]))

    def _train_temporal(self, batch: hl.Clips, update_parameters: UpdateFunction) -> None:
        frames = batch.frames
        targets = batch.targets["frame"]
        mask = frames.new_ones(frames.shape[:2], dtype=torch.bool) if batch.mask is None else batch.mask
        label_mask = batch.labelled["frame"] if batch.labelled else None
        if self.policy == "joint":
            update_parameters(_compute_joint_loss(self.model(frames, mask, None)[0] * mask[..., None], batch))
            return
        use_snapshot = self.policy == "snapshot"
        state = None
        window_results = []
        for start in range(0, frames.shape[1], self.span):
            window = slice(start, start + self.span)
            if use_snapshot:
                input_state = _map_state(lambda tensor: tensor.detach().requires_grad_(), state)
                output, state = self._forward_with_snapshot(frames[:, window], mask[:, window], input_state)
                window_results.append(
                    _WindowResult(_flatten_state(input_state), output, _flatten_state(state))
                )
            else:
                output, state = self.model(
                    frames[:, window], mask[:, window], _map_state(Tensor.detach, state)
                )
            if label_mask is None:
                update_parameters(F.mse_loss(output, targets[:, window]), retain_graph=use_snapshot)
            elif (rows := label_mask[:, window]).any():
                update_parameters(
                    F.mse_loss(output[rows], targets[:, window][rows]), retain_graph=use_snapshot
                )
        if use_snapshot:
            output = torch.cat([result.output for result in window_results], 1)
        else:
            output = self.model(frames, mask, None)[0]
        loss = F.mse_loss((output * mask[..., None]).sum(1), batch.targets["clip"])
        update_parameters(self._compute_surrogate_loss(window_results, loss) if use_snapshot else loss)

    def _compute_surrogate_loss(self, window_results: list[_WindowResult], loss: Tensor) -> Tensor:
        """Return a scalar whose gradient is that of `loss`, backpropagated through the detached states."""
        parameters = list(self.parameters.values())
        state_gradients = ()
        total_gradients = None
        output_gradients = torch.autograd.grad(loss, [result.output for result in window_results])
        for result, output_gradient in zip(window_results[::-1], output_gradients[::-1], strict=True):
            input_gradients = torch.autograd.grad(
                [result.output, *result.output_state[: len(state_gradients)]],
                [*parameters, *result.input_state],
                [output_gradient, *state_gradients],
            )
            gradients = input_gradients[: len(parameters)]
            state_gradients = input_gradients[len(parameters) :]
            if total_gradients is None:
                total_gradients = gradients
            else:
                total_gradients = torch._foreach_add(total_gradients, gradients)
        pairs = zip(parameters, total_gradients, strict=True)
        return sum((parameter * gradient).sum() for parameter, gradient in pairs)


def _flatten_state(state: RecurrentState) -> tuple[Tensor, ...]:
    return (state,) if isinstance(state, Tensor) else state or ()


def _map_state(function: Callable[[Tensor], Tensor], state: RecurrentState) -> RecurrentState:
    return function(state) if isinstance(state, Tensor) else state and tuple(map(function, state))


def _compute_joint_loss(output: Tensor, batch: hl.Clips) -> Tensor:
    targets = batch.targets["frame"]
    clip_loss = F.mse_loss(output.sum(1), batch.targets["clip"])
    if not batch.labelled:
        return clip_loss + F.mse_loss(output, targets)
    label_mask = batch.labelled["frame"]
    return clip_loss + F.mse_loss(output[label_mask], targets[label_mask]) if label_mask.any() else clip_loss


class BaselineModule(L.LightningModule):
    """`BaselineLoop` as a LightningModule with manual optimization."""

    def __init__(self, model: nn.Module, policy: str, span: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.loop = BaselineLoop(model, policy, span)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.loop.optimizer

    def transfer_batch_to_device(self, batch: hl.Clips, device: torch.device, _: int) -> hl.Clips:
        return batch if batch.device == device else batch.to(device, non_blocking=True)

    def training_step(self, batch: hl.Clips) -> None:
        optimizer = self.optimizers()

        def update_parameters(loss: Tensor, retain_graph: bool = False) -> None:
            optimizer.zero_grad()
            self.manual_backward(loss, retain_graph=retain_graph)
            optimizer.step()

        self.loop.step(batch, update_parameters)
