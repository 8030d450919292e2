"""The flash_simt family's knobs, resources and source. It takes every attention, on every GPU."""

from __future__ import annotations

from functools import partial

from fusetune.arrays import ceil_div, round_up
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.source import WARP_SIZE, source_beside
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.attention.cuda import model, source
from fusetune.operators.attention.cuda.model import Tiling
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space

_SUPPORTED = {"query_warps": (1, 2, 4, 8), "warp_queries": (4, 8, 16, 32)}
_LANES, _OWN_KEYS = 8, 8  # the lanes that share a row, and the keys of each in a step
_KEYS = _LANES * _OWN_KEYS
_MOST_WIDTH = 128
_SPARE_REGISTERS = 64


def _space(attention: Attention, target: CudaTarget) -> Space:
    rows = model.matrix_rows(attention)
    choices = {
        "query_warps": _SUPPORTED["query_warps"],
        "warp_queries": tuple(n for n in _SUPPORTED["warp_queries"] if n < max(2 * rows, 5)),
        "key_splits": model.split_choices(attention, target),
    }
    tiling = partial(_tiling, attention, target)
    return model.modelled_space(target, choices, _SUPPORTED, tiling, "query_warps")


def _width(attention: Attention) -> int:
    """Return the features in a slice of a head. Each of a row's lanes has runs of four."""
    slices = ceil_div(attention.head_size, _MOST_WIDTH)
    return round_up(ceil_div(attention.head_size, slices), 4 * _LANES)


def _tiling(attention: Attention, target: CudaTarget, config: Config) -> Tiling:
    warps, warp_rows, width = config["query_warps"], config["warp_queries"], _width(attention)
    rows, slices = warps * warp_rows, ceil_div(attention.head_size, width)
    own_rows, own_columns = warp_rows * _LANES // WARP_SIZE, width // _LANES
    # For each row: its sums, products and any mask, four of its features, and its softmax.
    registers = own_rows * (own_columns + _OWN_KEYS * (1 + bool(attention.mask)) + 8)

    # A load of four floats from shared memory takes the place of about four multiply-adds.
    slots = attention.head_size * (own_rows * _OWN_KEYS + own_rows + _OWN_KEYS)
    slots += _KEYS * (own_rows * own_columns + own_rows + own_columns) + 12 * own_rows * _OWN_KEYS
    copying = 4 * _KEYS * width * (slices + 1)
    return Tiling(
        attention,
        warps,
        warp_rows,
        _KEYS,
        config["key_splits"],
        registers + _SPARE_REGISTERS,
        shared_bytes=4 * ((rows + _KEYS) * (width + 4) + rows * (_KEYS + 4)),
        step_cycles=(slots * warps * WARP_SIZE + copying) / target.chip.products_per_cycle,
        steps_in_flight=0,
        slices=slices,
    )


def _lower(kernel: Attention | FusedAttention, target: CudaTarget, config: Config) -> DeviceProgram:
    tiling = _tiling(kernel.tuned_as, target, config)
    constants = {"LANES": _LANES, "WIDTH": _width(kernel.tuned_as)}
    return source.assemble(kernel, target, tiling, constants, source_beside(__file__, "simt.cu"))


def _declines(attention: Attention, target: CudaTarget) -> list[Problem]:
    return model.too_large(attention)


FLASH_SIMT = Family(
    "flash_simt", 1, Attention.op, ("cuda",), _space, _lower, _declines, in_models=True
)
