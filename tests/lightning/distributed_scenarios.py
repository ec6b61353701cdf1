"""Distributed test scenarios. They share one Lightning job, because starting processes is slow.

`python -m tests.lightning.distributed_scenarios WORLD_SIZE DIRECTORY` saves the results of each rank.
With `world_size=1`, a scenario returns the expected result.
"""

import faulthandler
import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchmetrics import PearsonCorrCoef, R2Score
from torchmetrics.classification import BinaryAUROC

import hierloss as hl
from hierloss.data import ClipLoader
from hierloss.errors import InputError
from hierloss.lightning import Checkpoints, FSDP2Strategy, read_checkpoint
from hierloss.lightning.distributed import all_gather_object
from hierloss.training.launch import exit_rank
from tests.engine import problems, reference
from tests.lightning.helpers import (
    BatchLoader,
    CallAtStep,
    flatten_parameters,
    make_clips,
    make_model,
    make_module,
    make_problem_module,
    make_trainer,
)

DTYPE = torch.float64
SELECTED_INDICES = range(2, 13)  # 11 of 15 clips, which neither 2 nor 3 ranks divide evenly.
LOADER_KINDS = [
    "subset",
    "workers",
    "weighted",
    "shuffled",
    "distributed",
    "batch sampler",
    "custom batch sampler",
    "distributed batch sampler",
    "collated dataset",
    "stream",
    "stream on one rank",
    "batch list",
]


def make_distributed_trainer(world_size, *, use_fsdp=False, **arguments):
    if world_size == 1:
        return make_trainer(**arguments)
    strategy = FSDP2Strategy(min_parameters=1) if use_fsdp else "ddp"
    return make_trainer(devices=world_size, strategy=strategy, **arguments)


def make_uneven_loaders(**options):
    """Return training and validation loaders whose last batch has one clip, so that some ranks get none."""
    return [ClipLoader(make_clips(count, count, DTYPE), batch_size=4, **options) for count in (9, 5)]


def run_uneven_batches(world_size, directory, policy):
    module = make_module(policy, dtype=DTYPE, max_grad_norm=1.0)
    trainer = make_distributed_trainer(world_size, max_epochs=2)
    trainer.fit(module, *make_uneven_loaders(shuffle=True))
    return {"weights": flatten_parameters(module), "metrics": dict(trainer.callback_metrics)}


def run_random_problem(world_size, directory, seed, policy):
    """Train a random model on unequal shards. The expected result comes from the reference loop."""
    problem = problems.create_problem(seed, temporal=seed % 3 == 2)
    if world_size == 1:
        reference.train(problem, policy)
    else:
        trainer = make_distributed_trainer(world_size)
        slices = {2: [slice(0, 4), slice(4, 5)], 3: [slice(0, 0), slice(0, 2), slice(2, 5)]}[world_size]
        shards = [problems.select_clips(batch, slices[trainer.global_rank]) for batch in problem.batches]
        trainer.fit(make_problem_module(problem, policy), BatchLoader(shards))
    return {name: tensor.cpu() for name, tensor in problem.get_weights().items()}


def collate_by_descending_length(clips):
    return hl.collate(sorted(clips, key=lambda clip: -len(clip["frames"])))


def run_torch_loader(world_size, directory, clip_count, batch_size):
    """Use a `DataLoader`, which Lightning pads. Some ranks have no frame labels for the metrics."""
    clips = make_clips(clip_count, 3, DTYPE)
    for index, clip in enumerate(clips):
        length = len(clip["frames"])
        clip["targets"]["sign"] = torch.arange(length) % 2
        clip["labelled"] = {name: torch.full((length,), index in (0, 6)) for name in ("frame", "sign")}
    levels = [
        hl.Level("frame", F.mse_loss, metrics={"r2": R2Score(), "pearson": PearsonCorrCoef()}),
        hl.Level("sign", F.binary_cross_entropy, readout=torch.sigmoid, metrics={"auroc": BinaryAUROC()}),
        hl.Level("clip", F.l1_loss, aggregate="sum"),
    ]
    module = hl.HierLossModule(make_model(dtype=DTYPE), partial(torch.optim.SGD, lr=0.1), levels)
    train_loader = DataLoader(clips, batch_size=clip_count, collate_fn=collate_by_descending_length)
    val_loader = DataLoader(clips, batch_size=batch_size, collate_fn=collate_by_descending_length)
    trainer = make_distributed_trainer(world_size)
    (metrics,) = trainer.test(module, val_loader, verbose=False)
    trainer.fit(module, train_loader, val_loader)
    return {"test": metrics, "weights": flatten_parameters(module), "val": dict(trainer.callback_metrics)}


class StreamDataset(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class ReversedBatchSampler(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def make_loader(kind, clips, rank, world_size):
    """Return a loader over `SELECTED_INDICES`. A random sampler has a different order on each rank."""
    generator = torch.Generator().manual_seed(rank)
    selected = [clips[index] for index in SELECTED_INDICES]
    subset_sampler = SubsetRandomSampler(SELECTED_INDICES)
    weights = [float(index in SELECTED_INDICES) for index in range(len(clips))]
    weighted_sampler = WeightedRandomSampler(weights, len(selected), False, generator)
    distributed_sampler = DistributedSampler(selected, world_size, rank)
    uneven_shard = selected[world_size - 1 :] if rank == 0 else [selected[rank - 1]]
    build_loader = partial(DataLoader, collate_fn=hl.collate)
    return {
        "subset": lambda: build_loader(clips, 2, sampler=subset_sampler),
        "workers": lambda: build_loader(clips, 2, sampler=subset_sampler, num_workers=1),
        "weighted": lambda: build_loader(clips, 2, sampler=weighted_sampler),
        "shuffled": lambda: build_loader(selected, 2, sampler=RandomSampler(selected, generator=generator)),
        "distributed": lambda: build_loader(selected, 2, sampler=distributed_sampler),
        "batch sampler": lambda: build_loader(clips, batch_sampler=BatchSampler(subset_sampler, 2, False)),
        "custom batch sampler": lambda: build_loader(
            clips, batch_sampler=ReversedBatchSampler(subset_sampler, 2, False)
        ),
        "distributed batch sampler": lambda: build_loader(
            selected, batch_sampler=BatchSampler(distributed_sampler, 2, False)
        ),
        "collated dataset": lambda: DataLoader(
            [hl.collate([clip]) for clip in clips], None, sampler=subset_sampler
        ),
        "stream": lambda: build_loader(StreamDataset(uneven_shard), 2),
        "stream on one rank": lambda: build_loader(
            StreamDataset(selected if rank == world_size - 1 else []), 2
        ),
        "batch list": lambda: BatchLoader([hl.collate([clip]) for clip in uneven_shard]),
    }[kind]()


def check_each_clip_is_used_once(world_size, directory, kind):
    """Use each clip's index as its frame value, so that hooks can record which clips are processed."""
    clips = [{"frames": torch.full((1, 1), float(index)), "targets": {"clip": 0.0}} for index in range(15)]
    forward_indices = []
    train_indices = []
    writer_indices = []
    model = nn.Linear(1, 1)
    model.register_forward_hook(
        lambda _, inputs, output: forward_indices.extend(inputs[0].flatten().int().tolist())
    )

    def assert_complete_and_clear(indices):
        all_indices = sorted(index for shard in all_gather_object(indices) for index in shard)
        assert all_indices == list(SELECTED_INDICES), kind
        indices.clear()

    class IndexRecorder(BasePredictionWriter):
        def on_train_batch_start(self, trainer, module, batch, batch_index):
            train_indices.extend(batch.frames.flatten().int().tolist())

        def on_validation_start(self, trainer, module):
            assert_complete_and_clear(train_indices)
            forward_indices.clear()

        def on_validation_end(self, trainer, module):
            assert_complete_and_clear(forward_indices)

        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            writer_indices.extend(batch_indices or [])

    module = hl.HierLossModule(
        model, partial(torch.optim.SGD, lr=1e-4), [hl.Level("clip", F.mse_loss, aggregate="sum")]
    )
    trainer = make_distributed_trainer(
        world_size, max_epochs=2, num_sanity_val_steps=0, callbacks=[IndexRecorder()]
    )
    torch.manual_seed(trainer.global_rank)
    build_loader = partial(make_loader, kind, clips, trainer.global_rank, world_size)
    trainer.fit(module, build_loader(), build_loader())
    assert trainer.current_epoch == 2 and not train_indices
    assert len(set(all_gather_object(float(model.weight.detach())))) == 1
    trainer.test(module, build_loader())
    assert_complete_and_clear(forward_indices)
    if world_size > 1:  # In a single process, Lightning's `predict` ignores `batch_sampler.sampler`.
        trainer.predict(module, build_loader())
        assert_complete_and_clear(forward_indices)
        if kind in ("subset", "batch sampler"):
            assert_complete_and_clear(writer_indices)
    return {}


def run_uneven_streams(world_size, directory, use_fsdp):
    """Give rank 0 two more batches than the other ranks."""
    clips = make_clips(8, dtype=DTYPE)
    global_batches = [clips[:3], clips[3:6], clips[6:7], clips[7:]]
    module = make_module(dtype=DTYPE)
    trainer = make_distributed_trainer(world_size, use_fsdp=use_fsdp, max_epochs=2)
    shards = [batch[trainer.global_rank :: world_size] for batch in global_batches]
    loader = DataLoader(StreamDataset([hl.collate(shard) for shard in shards if shard]), batch_size=None)
    # Make Lightning evaluate in inference mode, as it does under NCCL.
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        initial_metrics = trainer.validate(module, loader, verbose=False)
        trainer.predict(module, loader)
        trainer.fit(module, loader, loader)
    return {"initial": initial_metrics, "final": dict(trainer.callback_metrics)}


def run_fsdp_resume(world_size, directory, policy):
    """Stop and resume an FSDP2 run whose level has parameters, then test from its checkpoint."""
    for resume in (False, True):
        model = make_model(dtype=DTYPE)
        levels = [
            hl.Level("frame", F.mse_loss),
            hl.Level("clip", F.mse_loss, aggregate="sum", readout=nn.Linear(1, 1).double()),
        ]
        options = {"max_grad_norm": 1.0, "accumulate": 2 if policy == "joint" else 1}
        module = hl.HierLossModule(model, partial(torch.optim.AdamW, lr=0.02), levels, policy, **options)
        trainer = make_distributed_trainer(
            world_size,
            use_fsdp=True,
            max_epochs=2,
            max_steps=-1 if resume else 1,
            callbacks=[Checkpoints(directory)],
        )
        train_loader, val_loader = make_uneven_loaders()
        trainer.fit(module, train_loader, val_loader, ckpt_path=directory / "last.ckpt" if resume else None)
    assert world_size == 1 or len(model[0].weight.to_local()) < len(model[0].weight)
    (metrics,) = trainer.test(module, val_loader, ckpt_path="best", verbose=False)
    trainer.predict(module, val_loader)
    checkpoint = read_checkpoint(directory / "last.ckpt")
    return {
        "test": metrics,
        "weights": checkpoint["state_dict"],
        "optimizer_state": checkpoint["optimizer_states"][0]["state"],
    }


def check_overflow_on_one_rank(world_size, directory, fused):
    """Overflow float16 on rank 1 in the first of two batches. Every rank must skip only that step."""
    clips = make_clips(2 * 3)
    clips[1]["targets"]["clip"] = torch.tensor(3e4)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    module = make_module("joint", optimizer=partial(torch.optim.SGD, lr=0.1, fused=fused))
    initial_weights = flatten_parameters(module)
    recorded_weights = []
    recorder = CallAtStep(1, lambda module: recorded_weights.append(flatten_parameters(module)))
    trainer = make_distributed_trainer(
        world_size, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], callbacks=[recorder]
    )
    trainer.fit(module, ClipLoader(clips, batch_size=3))
    assert torch.equal(recorded_weights[0], initial_weights)
    assert not torch.equal(flatten_parameters(module), initial_weights)
    assert scaler.get_scale() == 32
    return {}


def check_signal_on_one_rank(world_size, directory):
    def run_training(name, *callbacks, resume=False):
        module = make_module(dropout=0.3)
        trainer = make_distributed_trainer(
            world_size, max_epochs=2, callbacks=[*callbacks, Checkpoints(directory / name)]
        )
        torch.manual_seed(trainer.global_rank + 10 * resume)
        loader = ClipLoader(make_clips(), batch_size=4, shuffle=True)
        trainer.fit(module, loader, ckpt_path=directory / name / "last.ckpt" if resume else None)
        return flatten_parameters(module)

    def send_signal(module):
        if module.global_rank == world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        run_training("resumed", CallAtStep(1, send_signal))
    assert torch.equal(run_training("resumed", resume=True), run_training("reference"))
    return {}


def run_lr_search(world_size, directory):
    tuner = Tuner(make_distributed_trainer(world_size, max_epochs=5, default_root_dir=directory))
    module = make_module("joint", dtype=DTYPE)
    return tuner.lr_find(module, *make_uneven_loaders(), num_training=6, update_attr=False).results


def check_input_errors(world_size, directory):
    if world_size > 1:
        trainer = make_distributed_trainer(world_size)
        loader = DataLoader(make_clips(), sampler=range(4 + trainer.global_rank), collate_fn=hl.collate)
        with pytest.raises(InputError, match="same length on all ranks"):
            trainer.fit(make_module(), loader)
        make_fsdp_trainer = partial(make_distributed_trainer, world_size, use_fsdp=True)
        with pytest.raises(InputError, match="FSDP2"):
            make_fsdp_trainer().fit(make_module("snapshot"), ClipLoader(make_clips()))
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        module = hl.HierLossModule(model, optimizer, [hl.Level("frame", F.mse_loss)])
        with pytest.raises(InputError, match="must be a factory"):
            make_fsdp_trainer().fit(module, ClipLoader(make_clips()))
    return {}


SCENARIOS = {
    **{
        f"problem {seed}, {policy}": partial(run_random_problem, seed=seed, policy=policy)
        for seed in range(6)
        for policy in problems.POLICIES
    },
    **{policy: partial(run_uneven_batches, policy=policy) for policy in ("recompute", "snapshot", "joint")},
    "DataLoader": partial(run_torch_loader, clip_count=7, batch_size=2),
    "DataLoader, batch of only padding": partial(run_torch_loader, clip_count=7, batch_size=1),
    "DataLoader, fewer clips than ranks": partial(run_torch_loader, clip_count=1, batch_size=2),
    **{f"fsdp2, {policy}": partial(run_fsdp_resume, policy=policy) for policy in ("recompute", "joint")},
    **{f"overflow, {fused=}": partial(check_overflow_on_one_rank, fused=fused) for fused in (False, True)},
    **{f"sharding, {kind}": partial(check_each_clip_is_used_once, kind=kind) for kind in LOADER_KINDS},
    **{f"streams, {use_fsdp=}": partial(run_uneven_streams, use_fsdp=use_fsdp) for use_fsdp in (False, True)},
    "signal on one rank": check_signal_on_one_rank,
    "learning rate search": run_lr_search,
    "input errors": check_input_errors,
}

if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # Print the stack of a deadlocked rank.
    world_size = int(sys.argv[1])
    output_directory = Path(sys.argv[2])
    results = {name: scenario(world_size, output_directory / name) for name, scenario in SCENARIOS.items()}
    torch.save(results, output_directory / f"rank_{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    exit_rank(0)
