import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run in parallel, and some start several ranks.

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
