"""These tests need PyTorch, so only `.ci/torch` and `pytest tests/pytorch` run them."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from fusetune.runners import workers
from tests.support import tune, warm


@pytest.fixture(scope="session", autouse=True)
def quick(shared_work):
    """Fork servers start from this process's imports, and timings are brief."""
    torch.set_num_threads(1)
    tune.time_briefly()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            workers, "subprocess", SimpleNamespace(Popen=warm._forked_popen, DEVNULL=None)
        )
        # The exporter would list its operators again for each module, which takes a second.
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        yield


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()
