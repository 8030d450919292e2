"""A module in a spec, and in `ft.run`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fusetune as ft

SCORER = """
import torch

class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 5)

    def forward(self, ids, shift=None, scale=None):
        return {"scores": self.head(self.table(ids)) * scale, "unused": shift}

def build():
    print("building")
    return Scorer().eval(), {"ids": torch.tensor([[1, 7, 3]]), "scale": torch.rand(5)}

def broken():
    raise KeyError("weights")
"""


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


def test_a_specs_module_takes_a_range_and_other_weights(capfd):
    Path("scorer.py").write_text(SCORER)
    exec(SCORER, names := {})
    module, _ = names["build"]()
    capfd.readouterr()
    np.savez("weights.npz", **{name: each.numpy() for name, each in module.state_dict().items()})
    keys = {"inputs": {"ids": [1, "length"]}, "sizes": {"length": {"max": 6}}}
    keys |= {"torch": "scorer.py:build", "params": "weights.npz", "unbound": ["head.bias"]}
    ft.run({"workload": {"op": "graph", **keys}}, trials=1, target="cpu").export("out")
    assert not capfd.readouterr().out

    kernel = ft.load("out")
    for length in (1, 5, 6):
        inputs = {"ids": torch.randint(11, (1, length)), "scale": torch.randn(5)}
        (scores,) = kernel(**inputs, **{"head.bias": module.head.bias.detach()})
        torch.testing.assert_close(torch.from_dlpack(scores), module(**inputs)["scores"])
    strided, dense = (
        torch.randn(5, dtype=torch.complex64).conj().imag,
        torch._neg_view(torch.randn(5)),
    )
    for negated in (strided, dense):
        with pytest.raises(ValueError, match=r"Pass scale\.resolve_neg"):
            kernel(inputs["ids"], negated, module.head.bias.detach())


def test_a_module_in_python_is_tuned_under_its_own_names():
    module = nn.Sequential(nn.Linear(8, 16), nn.ReLU()).eval()
    run = ft.run(module, torch.randn(4, 8), trials=1, target="cpu", threads=1)
    assert re.fullmatch(r"graph Sequential \w+ input=float32\[4,8\]", run.best.workload)
    assert run.best.device.endswith("threads=1")


@pytest.mark.parametrize(
    ("module", "inputs", "keys", "message"),
    [
        (nn.Linear(2, 2), torch.ones(2), {}, "the module is in training mode. Call .eval()"),
        (Calling(torch.relu), None, {}, "and has a Calling alone"),
        (Calling(torch.relu), (3,), {}, "the input x is of type int, not a tensor"),
        (Calling(lambda x: (x, [x])), torch.ones(2), {}, "the result output1 is of type list"),
        (Calling(torch.fft.fft), torch.ones(2), {}, "the result output is torch.complex64"),
        (Calling(torch.relu_), torch.ones(2), {}, "the module changes x in place"),
        (nn.Linear(3, 2).eval(), torch.ones(2), {}, "on input [2], the module raises Runtime"),
        (Calling(lambda x: x if x.sum() else -x), torch.ones(2), {}, "PyTorch can't export"),
        (Calling(torch.rand_like), torch.ones(9), {}, "9 of the 9 values of output differ"),
        (
            Calling(lambda x: x[:, -1] if x.shape[0] == 1 else x.mean(1)),
            torch.arange(6.0).view(2, 3),
            {"inputs": {"x": ["b", "n"]}, "sizes": {"b": "1..4", "n": "1..9"}},
            "differs from the module: on x [1, 3]",
        ),
        (Calling(torch.relu), torch.ones(2), {"sizes": {"n": {"max": 4}}}, "names no axis"),
        (Calling(torch.relu), torch.ones(2), {"inputs": {"y": [2]}}, "'y', which is not an input"),
        (Calling(torch.relu), torch.ones(2), {"thread": 1}, "Did you mean 'threads'?"),
    ],
)
def test_a_module_that_cannot_be_tuned_is_refused(module, inputs, keys, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ft.run(module, inputs, target="cpu", **keys)
    assert not Path("results").exists()


def test_a_function_that_raises_is_named_with_its_line_and_the_specs():
    Path("scorer.py").write_text(SCORER)
    Path("spec.yaml").write_text("workload:\n  op: graph\n  torch: scorer.py:broken\ntarget: cpu")
    with pytest.raises(ValueError, match=r"spec.yaml:3: .*KeyError: 'weights' \(at scorer.py:17\)"):
        ft.run("spec.yaml")
