import re

import numpy as np
import pytest
from scipy import special

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.errors import InputError
from fusetune.operators.attention import reference
from fusetune.operators.attention.onnx_models import onnx_models
from fusetune.operators.attention.workload import Attention
from fusetune.spec.plan import read_plan
from fusetune.workloads.onnx_baseline import onnx_session

KEYS = {"op": "attention", "heads": 4, "length": 9, "head_size": 16}


def workloads(folder, **changes):
    lines = "".join(f"  {key}: {value}\n" for key, value in {**KEYS, **changes}.items())
    (folder / "spec.yaml").write_text(f"workload:\n{lines}target: cpu\n")
    return [job.setup.workload for job in read_plan(folder / "spec.yaml").jobs]


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"causal": "yes"}, "diagonal", 0),
        ({"causal": "bottom_right"}, "causal", "top_left"),
        ({"causal": "Bottom-Right", "kv_length": 12}, "diagonal", 3),
        ({"causal": "top_left", "kv_length": 12}, "diagonal", 0),
        ({"mask": "true"}, "mask_shape", (1, 1, 9, 9)),
        ({"mask": "[batch, 1, 1, key]", "batch": 2}, "mask_shape", (2, 1, 1, 9)),
        ({"mask": "none"}, "mask", ()),
        ({"scale": 0.25}, "scale", None),
        ({"scale": "1e-5"}, "factor", 1e-5),
        ({"kv_heads": 2}, "group", 2),
    ],
)
def test_a_key_is_read_and_the_name_gives_it_back(tmp_path, changes, field, value):
    (attention,) = workloads(tmp_path, **changes)
    assert getattr(attention, field) == value
    assert Attention.from_name(attention.name) == attention


def test_the_keys_follow_each_listed_length(tmp_path):
    found = workloads(tmp_path, length=[3, 5], causal="true")
    assert [(each.length, each.kv_length) for each in found] == [(3, 3), (5, 5)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 3}, ":6: .*must divide heads, 4"),
        ({"kv_length": 4, "causal": "true"}, ":7: .*needs an alignment"),
        ({"causal": "lower"}, ":6: .*top_left"),
        ({"mask": [1, 1, 9, 9]}, ":6: .*Name the axes"),
        ({"mask": "[key, query]"}, ":6: .*in that order"),
        ({"scale": ".nan"}, ":6: .*Give a number"),
        ({"head_size": 5000}, ":5: .*at most 1024"),
    ],
)
def test_an_impossible_value_is_refused_with_its_line(tmp_path, changes, message):
    with pytest.raises(InputError) as raised:
        workloads(tmp_path, **changes)
    assert re.search(message, str(raised.value))


@pytest.mark.parametrize(("length", "kv_length"), [(7, 7), (4, 11), (11, 4)])
@pytest.mark.parametrize("causal", ["", "top_left", "bottom_right"])
def test_the_reference_is_the_definition(length, kv_length, causal, monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_SCORES", 25)
    attention = Attention(2, 4, 2, length, kv_length, 5, causal=causal, mask=("query", "key"))
    inputs, (found,) = attention.case(0)
    q, k, v, mask = (each.astype("float64") for each in inputs)
    is_seen = np.tri(length, kv_length, attention.diagonal if causal else kv_length, dtype=bool)
    scores = np.where(is_seen, q @ k.repeat(2, 1).swapaxes(2, 3) / 5**0.5 + mask, -np.inf)
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(special.softmax(scores, -1)) @ v.repeat(2, 1)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    assert attention.visible_pairs == is_seen.sum()


def test_a_case_holds_the_rows_that_break_an_online_softmax():
    (*_, v, mask), (y,) = Attention(1, 1, 1, 8, 64, 4, mask=("query", "key")).case(0)
    mask, y = mask[0, 0], y[0, 0]
    empty, least = np.isneginf(mask).all(1), (mask == np.finfo("float32").min).all(1)
    assert empty.any() and not y[empty].any()
    np.testing.assert_allclose(y[least][0], v[0, 0].mean(0), atol=1e-6)
    assert (np.isneginf(mask[:, :56]).all(1) & ~empty).any()


@pytest.mark.parametrize(
    "attention",
    [
        Attention(2, 4, 2, 9, 9, 16, causal="top_left"),
        Attention(1, 2, 2, 5, 12, 8, scale=0.5),
        Attention(2, 2, 1, 12, 9, 8, causal="bottom_right", mask=("batch", "key")),
    ],
    ids=lambda each: each.slug,
)
def test_each_of_the_baselines_ways_is_right(attention):
    inputs, (expected,) = attention.case(0)
    given = {each.name: array for each, array in zip(attention.inputs, inputs, strict=True)}
    allowed = attention.allowed_error(attention.output, expected, host.host_cpu(1), True)
    wrong = {
        name: mismatch(onnx_session(model, 1).run(None, given)[0], expected, *allowed)
        for name, model in onnx_models(attention)
    }
    assert wrong == dict.fromkeys(wrong) and len(wrong) >= 3
