"""Atomic checkpoint writes, and verification by every API that loads a checkpoint."""

import errno
import io
import math
import pathlib
from fractions import Fraction
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

import hierloss as hl
from hierloss.data import ClipLoader
from hierloss.errors import HierLossError, InputError, NonFiniteError
from hierloss.lightning import Checkpoints, read_checkpoint
from tests.lightning.helpers import (
    CallAtStep,
    corrupt_checkpoint,
    make_clips,
    make_levels,
    make_model,
    make_module,
    make_trainer,
)

ignore_missing_callback = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


def run_training(directory, *callbacks, module=None):
    trainer = make_trainer(max_epochs=2, callbacks=[*callbacks, Checkpoints(directory)])
    trainer.fit(module or make_module(), ClipLoader(make_clips(4), batch_size=4))


@pytest.fixture
def checkpoint_path(tmp_path):
    run_training(tmp_path)
    return tmp_path / "last.ckpt"


def assert_first_epoch_is_kept(directory):
    assert sorted(path.name for path in directory.iterdir()) == ["best.ckpt", "last.ckpt"]
    assert [read_checkpoint(path)["global_step"] for path in directory.iterdir()] == [1, 1]


@pytest.mark.parametrize("free_bytes", [0, 100, 5000])
def test_full_disk_keeps_previous_checkpoint(tmp_path, monkeypatch, free_bytes):
    class SizeLimitedFile(io.FileIO):
        def write(self, data):
            if self.tell() + len(data) > free_bytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    def limit_file_size(_):
        patch.setattr(pathlib.Path, "open", lambda path, mode: SizeLimitedFile(path, mode))

    with monkeypatch.context() as patch, pytest.raises(HierLossError, match=r"\.ckpt: No space left"):
        run_training(tmp_path, CallAtStep(1, limit_file_size))
    assert_first_epoch_is_kept(tmp_path)


def test_non_finite_weights_keep_previous_checkpoint(tmp_path):
    model = make_model()
    model.register_buffer("mask", torch.tensor(-math.inf))  # Non-finite at construction, which is allowed.
    model.register_buffer("average", torch.zeros(()))
    module = hl.HierLossModule(model, partial(torch.optim.SGD, lr=0.1), make_levels())
    with pytest.raises(NonFiniteError, match=r"model\.average"):
        run_training(
            tmp_path, CallAtStep(1, lambda module: module.model.average.fill_(math.nan)), module=module
        )
    assert_first_epoch_is_kept(tmp_path)


def test_checkpoint_with_unsafe_object_is_not_written(tmp_path):
    class PathSaver(pl.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["path"] = tmp_path if trainer.global_step > 1 else str(tmp_path)

    with pytest.raises(InputError, match="pathlib"):
        run_training(tmp_path, PathSaver())
    assert_first_epoch_is_kept(tmp_path)


def test_single_byte_corruption_raises_or_loads_identical_data(tmp_path):
    path = tmp_path / "small.ckpt"
    expected = {"hierloss": {"format": 1}, "weights": torch.randn(20), "step": 7}
    torch.save(expected, path)
    content = path.read_bytes()
    error_count = 0
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x11]) + content[offset + 1 :])
        try:
            torch.testing.assert_close(read_checkpoint(path), expected, rtol=0, atol=0)
        except InputError:
            error_count += 1
    assert len(content) // 3 < error_count < len(content)


class CustomReader(TorchCheckpointIO):
    def load_checkpoint(self, path, **options):
        return super().load_checkpoint(path, **options)


def load_module(source, **options):
    return hl.HierLossModule.load_from_checkpoint(
        source, model=make_model(), optimizer=torch.optim.AdamW, levels=make_levels(), **options
    )


def load_with_trainer(path, method="test", plugin_type=None, use_callback=False, **options):
    trainer = make_trainer(
        max_epochs=2,
        callbacks=[Checkpoints("unused")] if use_callback else [],
        plugins=plugin_type() if plugin_type else None,
    )
    module = make_module()
    getattr(trainer, method)(module, ClipLoader(make_clips(4)), ckpt_path=path, **options)
    return module


LOAD_FUNCTIONS = {
    "path": load_module,
    "URL": lambda path, **options: load_module(path.as_uri(), **options),
    "file object": lambda path, **options: load_module(io.BytesIO(path.read_bytes()), **options),
    **{
        f"{method}, use_callback={use_callback}": partial(
            load_with_trainer, method=method, use_callback=use_callback
        )
        for method in ("fit", "validate", "test", "predict")
        for use_callback in (False, True)
    },
    "ckpt_path URL": lambda path, **options: load_with_trainer(path.as_uri(), **options),
    "asynchronous plugin": partial(load_with_trainer, plugin_type=AsyncCheckpointIO),
    "custom plugin": partial(load_with_trainer, plugin_type=CustomReader),
}


@ignore_missing_callback
@pytest.mark.parametrize("name", LOAD_FUNCTIONS)
def test_every_load_function_verifies_checksums(checkpoint_path, name):
    load_function = LOAD_FUNCTIONS[name]
    expected = torch.load(checkpoint_path, map_location="cpu")["state_dict"]
    torch.testing.assert_close(load_function(checkpoint_path).cpu().state_dict(), expected, rtol=0, atol=0)
    corrupt_checkpoint(checkpoint_path)
    with pytest.raises(InputError, match=r"(last\.ckpt|BytesIO.*) is corrupt"):
        load_function(checkpoint_path)
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-100])
    with pytest.raises(InputError, match="is truncated"):
        load_function(checkpoint_path, weights_only=False)


@ignore_missing_callback
@pytest.mark.parametrize("load_function", [load_module, load_with_trainer])
def test_arbitrary_objects_require_weights_only_false(checkpoint_path, monkeypatch, load_function):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Changes the default of `torch.load`.
    checkpoint = read_checkpoint(checkpoint_path)
    torch.save(checkpoint | {"extra": Fraction(1, 3)}, checkpoint_path)
    with pytest.raises(InputError, match="not plain data"):
        load_function(checkpoint_path)
    module = load_function(checkpoint_path, weights_only=False)
    torch.testing.assert_close(module.cpu().state_dict(), checkpoint["state_dict"], rtol=0, atol=0)


@ignore_missing_callback
def test_plugin_with_custom_storage_loads_its_checkpoint(checkpoint_path):
    checkpoint = read_checkpoint(checkpoint_path)

    class InMemoryReader(TorchCheckpointIO):
        def load_checkpoint(self, path, **options):
            return checkpoint

    module = load_with_trainer("key", plugin_type=InMemoryReader)
    torch.testing.assert_close(module.state_dict(), checkpoint["state_dict"], rtol=0, atol=0)


def test_load_from_checkpoint_raises_on_instance(checkpoint_path):
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        make_module().load_from_checkpoint(checkpoint_path)


def test_invalid_file_errors_name_the_cause(checkpoint_path):
    content = checkpoint_path.read_bytes()
    invalid_path = checkpoint_path.with_name("invalid.ckpt")
    with pytest.raises(InputError, match="no checkpoint at"):
        read_checkpoint(invalid_path)
    for size in (0, 3, 1000, len(content) // 2, len(content) - 1):
        invalid_path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"invalid\.ckpt is (truncated|not a)"):
            read_checkpoint(invalid_path)
    for value, message in [
        ({"state_dict": {}}, "no 'hierloss' entry"),
        (torch.zeros(2), "no 'hierloss' entry"),
        (torch.nn.Linear(1, 1), "not plain data"),
        ({"hierloss": {"format": 2}}, "format 2"),
    ]:
        torch.save(value, invalid_path)
        with pytest.raises(InputError, match=message):
            read_checkpoint(invalid_path)
