"""These tests need PyTorch, so only `.ci/torch` and `pytest tests/pytorch` run them."""

from types import SimpleNamespace

import pytest
import torch

from fusetune.runners import workers
from tests.support import tune, warm


@pytest.fixture(scope="session", autouse=True)
def quick():
    """Fork servers start from this process's imports, and timings are brief."""
    torch.set_num_threads(1)
    tune.time_briefly()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            workers, "subprocess", SimpleNamespace(Popen=warm._forked_popen, DEVNULL=None)
        )
        yield


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()
