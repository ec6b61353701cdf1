import sys

import pytest

from hierloss.cli.train import main


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Run `hierloss-train` in process, in `tmp_path`. Return `stream`, or stderr if `fails`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("hydra._internal.utils.is_under_debugger", lambda: False)

    def run_command(*arguments, fails=False, code=1, stream="out"):
        monkeypatch.setattr(sys, "argv", ["hierloss-train", *map(str, arguments)])
        capsys.readouterr()
        if not fails:
            main()
            return getattr(capsys.readouterr(), stream)
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert exit_info.value.code == code
        return capsys.readouterr().err

    return run_command
