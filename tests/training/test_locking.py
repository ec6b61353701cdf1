import errno
import os
import socket

import pytest

from hierloss.errors import InputError
from hierloss.training import run_directory


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_lease_excludes_live_run_and_expires_after_kill(tmp_path, monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_unsupported)
    monkeypatch.setattr(run_directory, "_LEASE_SECONDS", 1)
    with run_directory.lock_directory(tmp_path, is_new=True):
        lock_files = {path: path.read_text() for path in tmp_path.iterdir()}
        with (
            pytest.raises(InputError, match="still using"),
            run_directory.lock_directory(tmp_path, is_new=False),
        ):
            pass
    assert any(socket.gethostname() in text for text in lock_files.values())
    for path, text in lock_files.items():  # Simulate a run that was killed on another node.
        path.write_text(text.replace(socket.gethostname(), "another-node"))
    with run_directory.lock_directory(tmp_path, is_new=False):
        assert not any("another-node" in path.read_text() for path in tmp_path.iterdir())
