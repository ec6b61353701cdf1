import os
import warnings
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _isolate_directory_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Lightning's launchers do not unset LOCAL_RANK and MASTER_PORT.
        yield


@pytest.fixture(autouse=True)
def _ignore_leaf_spec_warning():
    """Ignore the `FutureWarning` that Lightning triggers in torch's pytree module for every loader."""
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
