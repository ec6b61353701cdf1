"""A model for multiple instance learning, where one label applies to an unordered bag of instances."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hierloss.models.mlp import MLP

_INPUT_DROPOUT = 0.3
_GATE_PENALTY = 0.00015
_THRESHOLDS = (-1.0, 0.0, 1.0)  # In standard deviations.
_MAX_KERNEL_EXAMPLES = 400  # With more training bags, the two networks are sufficient.
_KERNEL_GAIN = 20  # Scales `KernelMachine.values`, so that they reach the magnitude of a logit in few steps.
_KERNEL_PROBABILITY = 0.2  # The probability that a training bag is routed to the kernel machine.
_KERNEL_WEIGHT = 0.6  # The weight of the kernel machine's logit in eval mode.


@dataclass(frozen=True)
class _PackedBags:
    """Bags without padding: `instances` is `[N, features]`, and `bag_indices` is `[N]`."""

    instances: Tensor
    bag_indices: Tensor
    bag_count: int

    def reduce_by_bag(self, values: Tensor, reduction: str) -> Tensor:
        """Reduce per-instance `values` `[N, C]` to `[bag_count, C]`. An empty bag gives zeros."""
        output = values.new_zeros(self.bag_count, values.shape[1])
        index = self.bag_indices[:, None].expand_as(values)
        return output.scatter_reduce(0, index, values, reduction, include_self=False)


def _pack_bags(frames: Tensor, mask: Tensor) -> _PackedBags:
    return _PackedBags(frames[mask], mask.nonzero()[:, 0], len(frames))


class BagNet(nn.Module):
    """Maps bags `[B, L, features]` to instance scores `[B, L, outputs]` whose `aggregate` is the bag logit.

    The bag logit is the mean of two branches. The embedding branch pools an embedding of each instance. The
    summary branch applies soft thresholds to each feature's mean, maximum and minimum over the bag. A small
    training set adds a third branch, a kernel machine on the summaries.

    In training mode, each bag is routed to one random branch, so that each branch learns the full task. In
    eval mode, the scores within a bag differ by the logits of the corresponding single-instance bags.

    Args:
        frame_shape: The shape of one instance.
        outputs: The number of outputs per instance.
        hidden: The width of each hidden layer.
        dropout: The dropout rate after each hidden layer.
        activation: "relu", "gelu", "silu" or "tanh".
        aggregate: The level's pooling function, "max" or "mean".
        summaries: The summaries of the training bags or of a large sample, as `[bags, 3 * features]`.
    """

    temporal = True
    looks_ahead = True
    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        frame_shape: Sequence[int],
        outputs: int,
        *,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.3,
        activation: str = "relu",
        aggregate: str = "max",
        summaries: Tensor | None = None,
    ) -> None:
        super().__init__()
        (feature_count,) = frame_shape
        summary_size = 3 * feature_count
        self.aggregate = aggregate
        self.input_dropout = nn.Dropout(_INPUT_DROPOUT)
        self.embed = MLP(frame_shape, 1, hidden=hidden, dropout=dropout, activation=activation).layers[:-1]
        self.head = nn.Linear(2 * hidden[-1], outputs)
        self.gate = nn.Parameter(torch.ones(summary_size))
        self.l1_penalties = {"gate": _GATE_PENALTY}
        encoding_shape = (len(_THRESHOLDS), summary_size)
        self.summarise = MLP(encoding_shape, outputs, hidden=hidden, dropout=dropout, activation=activation)
        if summaries is None:
            summaries = torch.zeros(1, summary_size)
        self.register_buffer("centre", summaries.mean(0))
        self.register_buffer("scale", summaries.std(0, correction=0) + (0.05 if len(summaries) > 1 else 1))
        use_kernel = 1 < len(summaries) <= _MAX_KERNEL_EXAMPLES
        self.kernel = KernelMachine((summaries - self.centre) / self.scale, outputs) if use_kernel else None

    def forward(self, frames: Tensor, mask: Tensor, state: None = None) -> tuple[Tensor, None]:
        bags = _pack_bags(frames, mask)
        summaries = self._compute_summaries(bags)
        if self.training:  # Pooling cancels the per-instance offsets, so training omits them.
            draws = torch.rand(bags.bag_count, 2, device=frames.device)
            use_embedding = draws[:, :1] < 0.5
            embedding_logits = self._run_embedding_branch(_pack_bags(frames, mask & use_embedding))
            logits = embedding_logits.where(use_embedding, self._run_summary_branch(summaries))
            if self.kernel:
                logits = self.kernel(summaries).where(draws[:, 1:] < _KERNEL_PROBABILITY, logits)
            return logits[:, None].expand(-1, frames.shape[1], -1), None
        logits = self._average_branches(bags, summaries)
        if self.kernel:
            logits = (1 - _KERNEL_WEIGHT) * logits + _KERNEL_WEIGHT * self.kernel(summaries)
        instance_scores = logits[bags.bag_indices] + self._compute_instance_offsets(bags)
        scores = logits.new_zeros(*mask.shape, logits.shape[1])
        return scores.index_put((mask,), instance_scores.to(scores)), None

    def _compute_instance_offsets(self, bags: _PackedBags) -> Tensor:
        """Return each instance's logit as a single-instance bag, minus the `aggregate` of those per bag."""
        count = len(bags.instances)
        singletons = _PackedBags(bags.instances, torch.arange(count, device=bags.instances.device), count)
        logits = self._average_branches(singletons, self._compute_summaries(singletons))
        pooled = bags.reduce_by_bag(logits, "amax" if self.aggregate == "max" else "mean")
        return logits - pooled[bags.bag_indices]

    def _compute_summaries(self, bags: _PackedBags) -> Tensor:
        statistics = [bags.reduce_by_bag(bags.instances, reduction) for reduction in ("mean", "amax", "amin")]
        return (torch.cat(statistics, 1) - self.centre) / self.scale

    def _average_branches(self, bags: _PackedBags, summaries: Tensor) -> Tensor:
        return (self._run_embedding_branch(bags) + self._run_summary_branch(summaries)) / 2

    def _run_embedding_branch(self, bags: _PackedBags) -> Tensor:
        embeddings = self.embed(self.input_dropout(bags.instances))
        pooled = [bags.reduce_by_bag(embeddings, reduction) for reduction in ("mean", "amax")]
        return self.head(torch.cat(pooled, 1))

    def _run_summary_branch(self, summaries: Tensor) -> Tensor:
        thresholds = summaries.new_tensor(_THRESHOLDS)[:, None]
        # The second term approximately centres the encoding.
        encoding = torch.tanh(2 * (summaries[:, None] - thresholds)) + torch.tanh(thresholds)
        return self.summarise(self.input_dropout(encoding) * self.gate)


class KernelMachine(nn.Module):
    """Kernel ridge regression with a Laplacian kernel and a learned target for each row of `examples`.

    The output for an example is close to its learned target, so gradient descent converges in few steps.
    """

    examples: Tensor
    inverse: Tensor

    def __init__(self, examples: Tensor, outputs: int) -> None:
        super().__init__()
        distances = torch.cdist(examples, examples, p=1).double()
        self.gamma = 1.5 / (float(distances.mean()) or 1.0)
        inverse = torch.linalg.inv((-self.gamma * distances).exp() + 0.03 * torch.eye(len(examples)))
        self.register_buffer("examples", examples, persistent=False)
        self.register_buffer("inverse", inverse.to(examples), persistent=False)
        self.values = nn.Parameter(torch.zeros(len(examples), outputs))

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):  # The product with `inverse` requires float32.
            similarities = (-self.gamma * torch.cdist(rows.float(), self.examples.float(), p=1)).exp()
            return (similarities @ self.inverse.float() @ (_KERNEL_GAIN * self.values.float())).to(rows)
