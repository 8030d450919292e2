"""Seeded random programs of views, writes and operators that we lack, cut into runs.

Each run's module, as the exporter would get it, is called in place of its export.
"""

import random

import pytest
import torch

from fusetune.pytorch.backend import backend
from fusetune.pytorch.cutting import find_cuts
from fusetune.pytorch.frozen import Frozen
from fusetune.pytorch.fused_layers import SPELLED_OUT
from fusetune.pytorch.observing import Observer
from fusetune.pytorch.part import Part

STEPS = (
    *("{} @ {}", "{} * {}", "{}.sin() + {}", "{}.clone()", "{}.contiguous()", "{}.max(0, True)[0]"),
    *("{}.t()", "{}[:1]", "{}.reshape(-1).view(3, 3)", "{}.split(1)[0]", "{}.detach()"),
    *("{}.mul_(0.5)", "{}.add_({}.cos())", "{}.tanh_()", "torch.special.i0e({})", "{}.sort()[0]"),
)


def program(seed):
    rng, names, lines = random.Random(seed), ["x", "y"], ["def function(x, y):"]
    for place in range(14):
        step = rng.choice(STEPS).format(rng.choice(names[-3:]), rng.choice(names))
        widened = ".repeat(3, 1)" * any(each in step for each in ("max", ":1", "split"))
        lines.append(f"    v{place} = {step}{widened}")
        names.append(f"v{place}")
    lines.append(f"    return {', '.join(rng.sample(names[2:], 3))}, {names[-1]}[1:]")
    exec("\n".join(lines), found := {"torch": torch})
    return found["function"]


def effects(function):
    """Its inputs and outputs afterwards, and the first that each shares memory with."""
    torch.manual_seed(0)
    inputs = torch.rand(3, 3), torch.rand(3, 6)[:, ::2].t()
    tensors = (*inputs, *function(*inputs))
    addresses = [each.untyped_storage().data_ptr() for each in tensors]
    return tensors, [*map(addresses.index, addresses)]


@pytest.mark.filterwarnings("ignore:fusetune leaves")
def test_values_strides_and_aliasing_are_pytorchs(monkeypatch):
    served = []

    def export(part, inputs, ranges):
        module = Frozen(part._run, part._signature, inputs, ranges)

        def kernel(*tensors):
            assert all(each.is_contiguous() for each in tensors)
            served.append(part)
            return [each.clone() for each in module(*(each.clone() for each in tensors))]

        return kernel

    monkeypatch.setattr(Part, "_export", export)
    for seed in range(20):
        function = program(seed)
        fast = backend(torch.fx.symbolic_trace(function), ())
        for _ in range(2):
            (ours, our_aliases), (theirs, their_aliases) = effects(fast), effects(function)
            torch.testing.assert_close(ours, theirs, check_stride=True, msg=f"seed {seed}")
            assert our_aliases == their_aliases, seed
    assert len(served) > 20


def test_a_matmul_right_after_a_sort_is_still_taken():
    graph = torch.fx.symbolic_trace(lambda x: torch.sort(x)[0] @ x)
    (observer := Observer(graph)).run(torch.rand(3, 3))
    (cut,) = find_cuts(observer.notes, lambda *_: None)
    assert [node.name for node in cut.nodes] == ["matmul"]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Converting mask")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [(), ("src_mask",), ("src_key_padding_mask",)])
def test_an_encoder_layer_is_spelled_out_as_pytorch_computes_it(norm_first, masks, monkeypatch):
    settings = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval()
    for each in layer.parameters():
        each.normal_(0, 0.5)
    x, given = torch.randn(3, 3, 8), dict.fromkeys(masks, torch.ones(3, 3).triu(1).bool())

    def outputs():
        return layer(x, **given), layer.self_attn(x, x, x, attn_mask=given.get("src_mask"))

    expected, used = outputs(), []
    for fused, spelled in SPELLED_OUT.items():
        monkeypatch.setattr(torch, fused.__name__, lambda *a, f=spelled: used.append(f) or f(*a))
    torch.testing.assert_close(outputs(), expected)
    assert len(used) == 2
