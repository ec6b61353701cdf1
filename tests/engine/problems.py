"""Seeded random training problems in float64, on models with edge cases."""

import os
import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hierloss as hl

DEVICE = os.environ.get("HIERLOSS_TEST_DEVICE", "cpu")
POLICIES = ["recompute", "snapshot", "joint"]
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.03, momentum=0.9, weight_decay=0.01),
    "adamw": partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1, eps=1e-4),
    "fused-sgd": partial(torch.optim.SGD, lr=0.03, momentum=0.9, fused=True),
    "fused-adam": partial(torch.optim.Adam, lr=0.01, eps=1e-4, fused=True),
}


class EdgeCaseModel(nn.Module):
    """Tied weights, a submodule registered twice, a frozen layer, and heads that one level reaches."""

    def __init__(self, checkpointing=None, noisy=False):
        super().__init__()
        self.frozen = nn.Linear(3, 4).requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.repeated_block = self.block
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.block[0].weight
        self.noise = nn.Sequential(nn.InstanceNorm1d(1), nn.Dropout(0.3)) if noisy else nn.Identity()
        self.norm = nn.BatchNorm1d(2) if noisy else nn.Identity()
        self.heads = nn.ModuleDict({name: nn.Linear(4, 2) for name in ("fine", "coarse", "unused")})
        self.checkpointing = checkpointing

    def apply_middle_layers(self, h):
        return self.tied(self.repeated_block(h)).tanh()

    def forward(self, x):
        h = self.block(self.frozen(x))
        if self.checkpointing is None or not h.requires_grad:
            h = self.apply_middle_layers(h)
        else:
            h = checkpoint(self.apply_middle_layers, h, use_reentrant=self.checkpointing == "reentrant")
        h = self.noise(self.norm(h.view(-1, 2, 2)).view(-1, 1, 4))[:, 0]
        return {name: head(h) for name, head in self.heads.items()}


class Recurrent(nn.Module):
    """A learned initial state, in a pytree with a counter that is changed in place."""

    def __init__(self, noisy=False):
        super().__init__()
        self.initial = nn.Parameter(torch.randn(4))
        self.cell = nn.GRUCell(3, 4)
        self.noise = nn.Dropout(0.3 * noisy)
        self.heads = nn.ModuleDict({name: nn.Linear(4, 2) for name in ("fine", "coarse", "unused")})

    def forward(self, frames, mask, state):
        state = state or {
            "h": self.initial.expand(len(mask), 4),
            "frame_count": mask.new_zeros(len(mask)).long(),
        }
        h = state["h"]
        frame_count = state["frame_count"].clone()
        outputs = []
        for t in range(mask.shape[1]):
            h = torch.where(mask[:, t, None], self.noise(self.cell(frames[:, t], h)), h)
            frame_count += mask[:, t]
            outputs.append(h + 0.125 * frame_count[:, None])
        outputs = torch.stack(outputs, 1)
        return {name: head(outputs) for name, head in self.heads.items()}, {
            "h": h,
            "frame_count": frame_count,
        }


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(2, 1, bias=False)

    def forward(self, values, mask):
        return (self.score(values).masked_fill(~mask[..., None], -torch.inf).softmax(1) * values).sum(1)


class Head(nn.Linear):
    def forward(self, outputs):
        return super().forward(outputs["coarse"])


class Rescaled(nn.Module):
    """Writes a function of the weights to a buffer through `.data`, and then divides by that buffer."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.heads = inner.heads
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, *inputs):
        self.scale.data.copy_(1 + 9 * self.heads["fine"].bias.detach().square().sum())
        result = self.inner(*inputs)
        outputs, *state = result if isinstance(result, tuple) else [result]
        outputs = {name: value / self.scale for name, value in outputs.items()}
        return (outputs, *state) if state else outputs


def create_weighted_cross_entropy(rng):
    """Return a class-weighted loss as a module, a partial or a lambda. It has `class_weights` set."""
    weight = torch.tensor(
        rng.choice([[1.0, 9.0], [3.0, 0.5], [0.0, 2.0]]), dtype=torch.float64, device=DEVICE
    )
    loss = rng.choice(
        [
            nn.CrossEntropyLoss(weight),
            partial(F.cross_entropy, weight=weight),
            lambda scores, classes: F.nll_loss(scores.log_softmax(1), classes, weight),
        ]
    )
    loss.class_weights = weight.tolist()
    return loss


def get_ramp_weight(batches_done):
    return 0.4 * batches_done


@dataclass
class Problem:
    model: nn.Module
    optimizer: object
    levels: list
    batches: list
    options: dict
    teacher: nn.Module | None = None

    def named_parameters(self):
        return list(nn.ModuleList([self.model, *self.levels]).named_parameters())

    def get_weights(self):
        items = nn.ModuleList([self.model, *self.levels, self.teacher])
        return {name: t.clone() for name, t in items.state_dict().items()}

    def create_loop(self, policy, **options):
        return hl.Loop(self.model, self.optimizer, self.levels, policy, **self.options | options)

    def train(self, policy, **options):
        loop = self.create_loop(policy, **options)
        losses = [{name: loss.item() for name, loss in loop.step(batch).items()} for batch in self.batches]
        loop.flush()
        self.teacher = loop.teacher
        return losses


def create_problem(
    seed,
    *,
    temporal=False,
    noisy=False,
    weighted=False,
    buffers=False,
    checkpointing=True,
    batches=3,
    clips=5,
):
    """Return a problem that is determined by the arguments.

    `noisy` adds dropout and BatchNorm, `weighted` class weights and partly missing targets, and `buffers` a
    buffer that each call changes.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    checkpoint_mode = rng.choice([None, "plain", "reentrant"])
    model = Recurrent(noisy) if temporal else EdgeCaseModel(checkpoint_mode if checkpointing else None, noisy)
    fine_span, middle_span = rng.choice([(1, 3), (1, 2), (2, 4), (2, 2)])
    levels = [
        hl.Level(
            "frame",
            rng.choice([F.mse_loss, F.cross_entropy]),
            span=fine_span,
            readout="fine",
            weight=rng.choice([1.0, 1.0, 0.5, get_ramp_weight]),
        ),
        hl.Level(
            "day",
            F.smooth_l1_loss,
            aggregate=rng.choice(["sum", "mean", "max"]),
            span=middle_span,
            readout=rng.choice(["fine", "coarse"]),
            weight=rng.choice([1.0, 0.3, get_ramp_weight]),
        ),
        hl.Level(
            "clip",
            F.mse_loss,
            aggregate=rng.choice(["sum", "mean", Attention()]),
            readout=rng.choice(["coarse", Head(2, 2)]),
            weight=rng.choice([1.0, 0.2, 2.0]),
        ),
    ]
    if weighted:
        del levels[0].loss
        levels[0].loss = create_weighted_cross_entropy(rng)
        for level in levels[1:]:
            level.loss = hl.ignore_nan(level.loss)
    model = Rescaled(model) if buffers else model
    rng.shuffle(levels)
    nn.ModuleList([model, *levels]).to(DEVICE, torch.float64)
    optimizer = list(OPTIMIZERS.values())[seed % len(OPTIMIZERS)]
    if rng.random() < 0.5:
        optimizer = optimizer(hl.parameters(model, levels))
    options = {
        "temporal": temporal,
        "max_grad_norm": rng.choice([None, 0.5]),
        "scheduler": rng.choice([None, partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)]),
    }
    return Problem(
        model, optimizer, levels, [_create_batch(rng, levels, clips) for _ in range(batches)], options
    )


def create_accumulation_problem(seed, **options):
    """Return a problem without schedules, so that accumulated batches equal one merged batch."""
    problem = create_problem(seed, weighted=seed % 3 > 0, buffers=seed % 2, batches=5, **options)
    problem.options["scheduler"] = None
    for level in problem.levels:
        level.weight = 0.7 if callable(level.weight) else level.weight
    return problem


def combine_asymmetrically(rows):
    """Combine `rows` by a rule that is neither symmetric in the levels nor homogeneous."""
    coefficients = torch.arange(1, len(rows) + 1).to(rows) / (1 + rows.norm(dim=1))
    return coefficients @ rows


def distort_frames(batch):
    batch.frames.mul_(0.9).add_(0.1)
    return batch


def create_multi_loss_problem(seed, factory=create_problem, **options):
    """Return a problem with a teacher, a level without targets, and learned weights or a combiner."""
    problem = factory(seed, **options)
    by_name = {level.name: level for level in problem.levels}
    fine_span = by_name["frame"].span
    day_span = by_name["day"].span
    problem.levels += [
        hl.Level("agree", F.mse_loss, span=fine_span, readout="coarse", target="teacher", weight=0.7),
        hl.Level("pooled", F.mse_loss, aggregate="mean", span=day_span, readout="fine", target="teacher"),
        hl.Level(
            "small", lambda p: p.square().mean(), span="clip", readout="fine", target="none", weight=0.3
        ),
    ]
    for i, level in enumerate(problem.levels):
        if seed % 3 != 1 and level.name in ("frame", "clip", "small"):
            settings = {key: getattr(level, key) for key in ("aggregate", "span", "readout", "target")}
            problem.levels[i] = hl.Level(level.name, level.loss, weight="learned", **settings).to(
                DEVICE, torch.float64
            )
    problem.optimizer = list(OPTIMIZERS.values())[seed % len(OPTIMIZERS)]
    if seed % 2:
        problem.optimizer = problem.optimizer(hl.parameters(problem.model, problem.levels))
    problem.options |= {
        "ema": 0.6,
        "augment": distort_frames,
        "combine": combine_asymmetrically if seed % 3 else None,
    }
    return problem


def _create_batch(rng, levels, clips):
    length = rng.randint(5, 9)
    mask = torch.arange(length) < torch.randint(1, length + 1, (clips, 1))
    mask &= torch.rand(clips, length) < 0.85
    frames = torch.randn(clips, length, 3, dtype=torch.float64).masked_fill(~mask[..., None], torch.nan)
    targets = {}
    labelled = {}
    for level in levels:
        size = 1 if level.per_frame else level.span
        shape = (clips,) if size == "clip" else (clips, -(-length // size))
        is_labelled = torch.rand(shape) < (0.8 if size == "clip" else rng.choice([0.1, 0.3, 1.0]))
        is_missing = ~is_labelled | (torch.rand(shape) < 0.1)
        if level.loss is F.cross_entropy or hasattr(level.loss, "class_weights"):
            target = torch.randint(2, shape).masked_fill(is_missing, -100).masked_fill(~is_labelled, 77)
        else:
            target = torch.randn(*shape, 2, dtype=torch.float64).masked_fill(is_missing[..., None], torch.nan)
            if isinstance(level.loss, hl.ignore_nan):
                target[torch.rand(target.shape) < 0.3] = torch.nan
        if rng.random() < 0.9:
            targets[level.name] = target
            labelled[level.name] = is_labelled
    return hl.Clips(frames, targets, mask, labelled).to(DEVICE)


def select_clips(batch, clips):
    """Return the clips of `batch` at the index `clips`."""
    targets, labelled = ({k: v[clips] for k, v in field.items()} for field in (batch.targets, batch.labelled))
    return hl.Clips(batch.frames[clips], targets, batch.mask[clips], labelled)


def merge_batches(batches, levels):
    """Return one batch with the clips of all `batches`."""
    length = max(batch.shape[1] for batch in batches)
    targets = {}
    labelled = {}

    def pad_and_concatenate(items, size):
        padded = [
            torch.cat([t, t.new_zeros(len(t), size - t.shape[1], *t.shape[2:])], 1) for t in items if size
        ]
        return torch.cat(padded or items)

    for level in levels:
        size = None if level.frames_per_label == "clip" else -(-length // level.frames_per_label)
        if labelled_batches := [batch for batch in batches if level.name in batch.targets]:
            sources = [batch if level.name in batch.targets else labelled_batches[0] for batch in batches]
            label_masks = [
                source.labelled[level.name] & (source is batch)
                for source, batch in zip(sources, batches, strict=True)
            ]
            targets[level.name] = pad_and_concatenate(
                [source.targets[level.name] for source in sources], size
            )
            labelled[level.name] = pad_and_concatenate(label_masks, size)
    frames, mask = (
        pad_and_concatenate([getattr(batch, key) for batch in batches], length) for key in ("frames", "mask")
    )
    return hl.Clips(frames, targets, mask, labelled)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)
