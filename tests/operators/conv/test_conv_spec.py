import re

import pytest

from fusetune.errors import InputError
from fusetune.spec.plan import read_plan

KEYS = {"op": "conv2d", "height": 9, "in_channels": 6, "out_channels": 12, "kernel": 3}


def workloads(folder, **changes):
    lines = "".join(f"  {key}: {value}\n" for key, value in {**KEYS, **changes}.items())
    (folder / "spec.yaml").write_text(f"workload:\n{lines}target: cpu\n")
    return [job.setup.workload for job in read_plan(folder / "spec.yaml").jobs]


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"kernel": "3x5"}, "kernel", (3, 5)),
        ({"stride": "(2, 1)"}, "out_size", (4, 7)),
        ({"padding": [1, 2]}, "padding", (1, 2, 1, 2)),
        ({"padding": "SAME", "stride": 2, "width": 8}, "padding", (1, 0, 1, 1)),
        ({"padding": "same", "dilation": 3}, "out_size", (9, 9)),
        ({"padding": "valid"}, "out_size", (7, 7)),
        ({"groups": "Depthwise"}, "groups", 6),
        ({"layout": "NCHW"}, "layout", "nchw"),
        ({"epilogue": "bias+ReLU6"}, "epilogue", ("bias", "relu6")),
        ({"dtype": "uint8"}, "out_dtype", "float32"),
        ({"dtype": "int8", "out_dtype": "int8"}, "out_dtype", ""),
    ],
)
def test_a_window_is_read_as_people_write_it(changes, field, value, tmp_path):
    (conv,) = workloads(tmp_path, **changes)
    assert getattr(conv, field) == value


def test_a_list_of_heights_gives_square_images(tmp_path):
    assert [conv.size for conv in workloads(tmp_path, height=[7, 14])] == [(7, 7), (14, 14)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 4}, ":7: groups is 4, which must divide in_channels, 6."),
        ({"kernel": 11}, ":6: the kernel spans 11x11, and x with its padding is only 9x9."),
        (
            {"kernel": [1, 3, 5]},
            ":6: workload.kernel can't be [1, 3, 5]. Give one number, or [height, width].",
        ),
        ({"padding": -1}, ":7: workload.padding can't be -1."),
        ({"padding": "same", "dilation": 10**5}, ":7: the padding comes to 100000,"),
        ({"bias": True}, ":7: workload has no key 'bias'. Name it in the epilogue"),
        ({"stride": 0}, ":7: workload.stride can't be 0."),
        ({"out_dtype": "int8"}, ":7: float32 inputs can't give int8. Use float32."),
        ({"epilogue": "column_scale"}, ":7: column_scale is for 8-bit inputs."),
        ({"dtype": "int8", "in_channels": 8000}, ":4: a sum of over 65536 8-bit products"),
    ],
)
def test_an_impossible_shape_is_refused_with_its_line(changes, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        workloads(tmp_path, **changes)


def test_check_lists_the_knobs_of_every_algorithm(tmp_path):
    workloads(tmp_path, in_channels=16)
    knobs = read_plan(tmp_path / "spec.yaml").jobs[0].knobs_by_family()["conv"]
    assert knobs["algorithm"] == ("direct", "winograd2", "winograd4")
    assert "in_block" in knobs
