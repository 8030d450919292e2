"""An autotuned Triton matmul as a peer: with plain loads, and with TMA in a persistent grid."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# rows, columns, depth, warps, and the numbers of stages to try
_BLOCKS = (
    (128, 256, 64, 8, (3, 4)),
    (256, 128, 64, 8, (3, 4)),
    (128, 128, 64, 4, (3, 4)),
    (128, 128, 128, 8, (3,)),
    (64, 128, 64, 4, (4, 6)),
    (64, 64, 128, 4, (4, 6)),
    (128, 32, 128, 4, (5,)),
    (16, 32, 256, 2, (4, 6)),
    (16, 64, 256, 4, (4,)),
)


@triton.jit
def _corner(tile, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down a band of eight rows of tiles, then across, which suits L2."""
    across = tl.cdiv(N, COLUMNS)
    top = tile // (8 * across) * 8
    band, place = tl.minimum(8, tl.cdiv(M, ROWS) - top), tile % (8 * across)
    return (top + place % band) * ROWS, place // band * COLUMNS


@triton.jit
def _finished(sums, bias, columns, N: tl.constexpr, FUSED: tl.constexpr):
    if FUSED:
        sums += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
        sums *= 0.5 + 0.5 * tl.erf(sums * 0.7071067811865476)
    return sums.to(tl.float16)


@triton.jit
def _with_pointers(
    a, b, bias, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FUSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    top, left = _corner(tl.program_id(0), M, N, ROWS, COLUMNS)
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    a += (rows % M)[:, None] * K + tl.arange(0, DEPTH)[None, :]
    b += tl.arange(0, DEPTH)[:, None] * N + columns[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        sums = tl.dot(tl.load(a + k), tl.load(b + k * N), sums)
    places = c + rows[:, None] * N + columns[None, :]
    tl.store(places, _finished(sums, bias, columns, N, FUSED), rows[:, None] < M)


@triton.jit
def _with_tma(
    a, b, bias, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FUSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(M, ROWS) * tl.cdiv(N, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = _corner(tile, M, N, ROWS, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            sums = tl.dot(a.load([top, k]), b.load([k, left]), sums)
        c.store([top, left], _finished(sums, bias, left + tl.arange(0, COLUMNS), N, FUSED))


def candidates(
    a: Any, b: Any, bias: Any, c: Any, multiprocessors: int
) -> dict[str, Callable[[], Any]]:
    """A call for each config. The caller times them all, as `triton.autotune` would.

    That way Triton's config is chosen by the same clock and cache mode that then judges it.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    (m, k), n = a.shape, b.shape[1]

    def call(
        kernel: Any, rows: int, columns: int, depth: int, warps: int, stages: int
    ) -> Callable[[], Any]:
        tiles, arrays = triton.cdiv(m, rows) * triton.cdiv(n, columns), [a, b, c]
        if kernel is _with_tma:
            boxes = ([rows, depth], [depth, columns], [rows, columns])
            arrays = [*map(TensorDescriptor.from_tensor, arrays, boxes)]
            tiles = min(tiles, multiprocessors)
        arguments = (*arrays[:2], a if bias is None else bias, arrays[2], m, n, k, bias is not None)
        return lambda: kernel[tiles,](
            *arguments, rows, columns, depth, num_warps=warps, num_stages=stages
        )

    kernels = {"pointers": _with_pointers, "tma": _with_tma}
    return {
        f"{name} {rows}×{columns}×{depth}, {stages} stages": call(
            kernels[name], rows, columns, depth, warps, stages
        )
        for name, (rows, columns, depth, warps, choices) in itertools.product(kernels, _BLOCKS)
        for stages in choices
        # Tiles that are far too tall or too small can't win, and each costs a compilation.
        if k % depth == n % columns == 0 and rows <= max(m, 64) and 8 * rows >= min(m, 512)
    }


def on_gpu(address: int, shape: tuple[int, ...]) -> Any:
    """float16 device memory as a tensor, with no copy."""
    interface = {"shape": shape, "typestr": "<f2", "data": (address, False), "version": 2}
    return torch.as_tensor(
        type("Memory", (), {"__cuda_array_interface__": interface})(), device="cuda"
    )
