"""Convolution as an implicit GEMM, on the GEMM families' own kernels.

Each group is an entry of the batch. A row of A is the window behind one pixel of y, which the
kernel gathers from x as it loads a tile, and B is w as it is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES, ceil_div
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.ranges import at_largest
from fusetune.devices.cuda.source import source_beside
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.conv.cuda.axes import axes_source, size_problems
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.keys import COLUMN_SCALE
from fusetune.operators.conv.workload import Conv
from fusetune.operators.gemm.gpu.guesses import BlockingOf
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm
from fusetune.operators.gemm.mma import pipelined
from fusetune.operators.gemm.mma.space import MMA, pipelined_space
from fusetune.operators.gemm.simt import space as simt
from fusetune.operators.gemm.wgmma import space as wgmma
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space

# The instructions that find and test an address: with a pixel's part at hand, and without it.
_WIDE_LOAD_SLOTS, _NARROW_LOAD_SLOTS = 8, 24
_MOST_UNROLLED_LOADS = 16
_SIMT_RUN = 4


def as_gemm(conv: Conv) -> Gemm:
    """Return the GEMM that has the convolution's sums."""
    sizes = conv.pixels, conv.group_outputs, conv.depth, conv.groups
    gemm = Gemm(*sizes, conv.dtype, conv.output.dtype, True, a_transposed=conv.layout == "nchw")
    return replace(gemm, epilogue=(COLUMN_SCALE,)) if conv.is_integer else gemm


def _is_pointwise(conv: Conv) -> bool:
    """Return whether each pixel of y comes from the same pixel of x alone."""
    return conv.taps == 1 and conv.out_size == conv.size and not any(conv.padding)


def _is_dense(conv: Conv) -> bool:
    """Return whether x itself is the matrix A."""
    return _is_pointwise(conv) and conv.groups == 1 and conv.layout == "nhwc"


def _run(conv: Conv) -> int:
    """Return how many elements of A's rows are always adjacent and aligned in x."""
    if conv.layout == "nhwc":
        length = conv.group_inputs
    else:
        length = math.prod(conv.size) if _is_pointwise(conv) else 1
    return math.gcd(length, GPU_ALIGNMENT_BYTES // ITEM_BYTES[conv.dtype])


def _gathering(
    conv: Conv, target: CudaTarget, run: int, dense: BlockingOf, config: Config
) -> Blocking:
    """Return a dense GEMM's blocking, with the cost of gathering A in loads of `run` elements."""
    blocking = dense(config)
    if _is_dense(conv):
        return blocking
    loads = blocking.rows * blocking.depth // run
    per_thread = ceil_div(loads, blocking.threads)
    is_wide = run >= _SIMT_RUN and per_thread <= _MOST_UNROLLED_LOADS
    slots = loads * (_WIDE_LOAD_SLOTS if is_wide else _NARROW_LOAD_SLOTS)
    return replace(
        blocking,
        # An unrolled load keeps its pixel's offset, and its position along each axis.
        registers=blocking.registers + (per_thread * (conv.rank + 1) if is_wide else 16),
        step_cycles=blocking.step_cycles + slots / target.chip.products_per_cycle,
        a_share=min(1, conv.inputs[0].size / (conv.pixels * conv.taps * conv.in_channels)),
    )


def _mma_space(conv: Conv, target: CudaTarget) -> Space:
    gemm = as_gemm(conv)
    dense = partial(pipelined.blocking, gemm, target)
    return pipelined_space(gemm, target, partial(_gathering, conv, target, _run(conv), dense))


def _simt_space(conv: Conv, target: CudaTarget) -> Space:
    gemm, run = as_gemm(conv), min(_run(conv), _SIMT_RUN)
    dense = partial(simt.blocking, gemm, target)
    return simt.simt_space(gemm, target, partial(_gathering, conv, target, run, dense))


def _wgmma_space(conv: Conv, target: CudaTarget) -> Space:
    return wgmma.WGMMA.space(as_gemm(conv), target)


def _lower(
    program: Callable[[ImplicitGemm, CudaTarget, Config], DeviceProgram],
    kernel: Conv | FusedConv,
    target: CudaTarget,
    config: Config,
) -> DeviceProgram:
    fused = FusedConv.of(kernel)
    conv, names = fused.conv, tuple(each.name for each in kernel.arguments)
    windows = [
        axes_source(fused),
        f"constexpr unsigned GATHERED_RUN = {_run(conv)};",
        source_beside(__file__, "windows.cuh"),
    ]
    matrix_a = "" if _is_dense(conv) else "\n".join(windows)
    implicit = ImplicitGemm(
        as_gemm(conv), conv.name, names, fused.y, fused.epilogue, True, matrix_a
    )
    return program(implicit, target, config)


def _lower_wgmma(kernel: Conv | FusedConv, target: CudaTarget, config: Config) -> DeviceProgram:
    """Lower by wgmma, or else by mma if a model wants a narrower y than the config can store."""
    conv = FusedConv.of(kernel).conv
    if wgmma.can_store(as_gemm(conv), config):
        return _lower(wgmma.program, kernel, target, config)
    return _lower(pipelined.program, kernel, target, _mma_space(at_largest(conv), target).default)


def _mma_declines(conv: Conv, target: CudaTarget) -> list[Problem]:
    if conv.groups > 1 and conv.group_inputs == 1:
        return [Problem("groups", "conv_mma needs more than one input channel in a group.")]
    return size_problems(conv, target) or MMA.declines(as_gemm(conv), target)


def _wgmma_declines(conv: Conv, target: CudaTarget) -> list[Problem]:
    if not _is_dense(conv):
        message = "conv_wgmma takes a 1×1 kernel in nhwc, with no stride, padding or groups."
        return [Problem("kernel", message)]
    return wgmma.WGMMA.declines(as_gemm(conv), target)


_family = partial(Family, version=1, operator=Conv.op, targets=("cuda",), in_models=True)
CONV_WGMMA = _family("conv_wgmma", space=_wgmma_space, lower=_lower_wgmma, declines=_wgmma_declines)
CONV_MMA = _family(
    "conv_mma", space=_mma_space, lower=partial(_lower, pipelined.program), declines=_mma_declines
)
CONV_SIMT = _family(
    "conv_simt", space=_simt_space, lower=partial(_lower, simt.program), declines=size_problems
)
