"""`torch.compile` with real tuning, through the entry point."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from fusetune.export.kernel import Kernel
from fusetune.pytorch import building


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 6)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.linear(x).relu_()
        return y, y.t(), x[0], torch.special.i0(y)


def compiled(module, **options):
    return torch.compile(module, backend="fusetune", options={"trials": 1, **options})


@pytest.fixture
def calls(monkeypatch):
    """The outputs of each call of an export."""
    made, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *a: made.append(call(*a)) or made[-1])
    return made


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:fusetune leaves")
def test_an_export_serves_its_own_weights_alone_and_is_found_again(calls, monkeypatch, capfd):
    net, x = Net().eval(), torch.randn(8, 4).t()
    fast, original = compiled(net), copy.deepcopy(net.state_dict())

    def served(count):
        """Calls it, and says which of the calls reached an export."""
        reached = []
        for _ in range(count):
            before, outputs = len(calls), fast(x)
            torch.testing.assert_close(outputs, net(x), check_stride=True)
            assert outputs[1].data_ptr() == outputs[0].data_ptr()
            assert outputs[2].data_ptr() == x.data_ptr()
            reached.append(len(calls) > before)
        return reached

    with pytest.warns(UserWarning, match=r"1 operation \(special_i0\).*no kernel for i0"):
        assert served(2) == [False, True]
    assert net.calls == 4
    assert fast(x)[0].data_ptr() == torch.from_dlpack(calls[-1][0]).data_ptr()
    assert "first trial" in capfd.readouterr().err

    net.linear.weight[1, 2] = 5
    assert served(2) == [False, True]
    assert "first trial" not in capfd.readouterr().err

    monkeypatch.setattr(building, "build", None)  # from here on, nothing may be built
    for _ in range(3):
        net.linear.bias.data += 1
        assert served(1) == [False]
    net.linear.bias = nn.Parameter(torch.randn(6))
    assert served(1) == [False]
    net.load_state_dict(original)
    assert served(2) == [False, True]
    torch.compiler.reset()
    assert served(2) == [False, True]
    assert len([*Path("results/torch").glob("*/*/manifest.json")]) == 2


@torch.inference_mode()
def test_one_export_serves_a_range(calls):
    with torch.inference_mode(False):
        table = nn.Embedding(7, 4)

    def function(ids):
        return (table(ids).view(ids.shape[0] * 2, 2) + 1).tanh()

    fast = torch.compile(
        function, backend="fusetune", dynamic=True, options={"trials": 1, "max_sizes": 6}
    )
    for length in (3, 2, 5, 6, 7):
        ids = torch.randint(7, (length,))
        torch.testing.assert_close(fast(ids), function(ids))
    assert [len(output) for (output,) in calls] == [4, 10, 12]
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 7]))


def test_gradients_are_left_to_pytorch():
    linear = nn.Linear(3, 2)
    with pytest.warns(UserWarning, match="gradients are needed") as said:
        fast = compiled(linear)
        for _ in range(2):
            fast(torch.ones(3)).sum().backward()
    assert len([each for each in said if "fusetune" in str(each.message)]) == 1
    assert linear.bias.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_budgets": 1}, "Did you mean 'time_budget'"),
        ({"max_sizes": [4, "many"]}, "max_sizes can't be"),
        ({"threads": 0}, "threads can't be 0"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x @ x, **options)(torch.ones(2, 2))
