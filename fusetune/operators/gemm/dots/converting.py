"""Copy rows of A in the type that the instruction reads: shifted, rounded or quantised."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from fusetune.operators.gemm.dots.tiling import DotTiling, held
from fusetune.operators.gemm.quantising import TINY
from fusetune.spaces.codegen.dots import bfloat16_bits
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import Expr, Memory, each_run, hold, let, loop, splat

_VECTORS_AT_ONCE = 4
_SIGN_BIT = 1 << 31


@dataclass(frozen=True)
class RowScales:
    """What `quantising.by_row` finds for each row of a block."""

    inverses: Memory
    steps: Memory
    zeros: Memory


@dataclass(frozen=True)
class ConvertedA:
    """A thread's copy of one block of rows of A, which are `tiling.copied_a_stride` apart."""

    tiling: DotTiling
    values: Memory
    scales: RowScales | None
    smoothing: Memory | None

    @classmethod
    def allocate(cls, tiling: DotTiling, smoothing: Memory | None) -> ConvertedA:
        rows, lanes = tiling.block_tiles * tiling.rows, tiling.lanes
        values = Memory.scratch(rows * tiling.copied_a_stride, held(tiling.dot.a_dtype), lanes)
        if not tiling.quantises:
            return cls(tiling, values, None, None)
        scales = (Memory.scratch(rows, dtype, lanes) for dtype in ("float32", "float32", "int32"))
        return cls(tiling, values, RowScales(*scales), smoothing)

    def fill(self, first: Expr, count: Expr, a: Memory, start: Expr, stride: int) -> None:
        """Emit the copy of `count` rows, which lie in `a` from `start`, to rows from `first`."""
        # In a loop of their own, one row's divisions overlap with the next row's loads.
        if self.scales:
            with loop(0, count) as row:
                self._find_scales(self.scales, let(first + row), a, let(start + row * stride))
        with loop(0, count) as row:
            self._convert_row(let(first + row), a, let(start + row * stride))

    def _smoothed(self, a: Memory, start: Expr, k: Expr, valid: int) -> Expr:
        value = a.load(start + k, valid)
        if self.smoothing:
            return hold(value * self.smoothing.load(k, valid), "float32", a.lanes)
        return value

    def _find_scales(self, scales: RowScales, row: Expr, a: Memory, start: Expr) -> None:
        """Emit the search for a row's range, and the scales that follow from it.

        Compared as signed integers, the bits of floats give the most. Compared as unsigned ones,
        they give the least. A NaN of either sign wins one of the two.
        """
        lanes = a.lanes
        extremes = {dtype: Memory.stack(lanes, dtype, lanes) for dtype in ("int32", "uint32")}
        for (dtype, extreme), zero in zip(extremes.items(), (0, _SIGN_BIT), strict=True):
            extreme.store(0, splat(zero, dtype, lanes))

        def widen_range(k: Expr, count: int) -> None:
            for at in range(0, count, lanes):
                value = let(self._smoothed(a, start, k + at, count - at))
                for dtype, extreme in extremes.items():
                    bits = tirx.reinterpret(f"{dtype}x{lanes}", value)
                    extreme.store(0, tirx.max(extreme.load(0), bits))

        def across_lanes(dtype: str, name: str) -> Expr:
            reduce = f"llvm.vector.reduce.{name}"
            bits = tirx.call_llvm_pure_intrin(dtype, reduce, extremes[dtype].load(0))
            return let(tirx.reinterpret("float32", bits))

        each_run(self.tiling.gemm.k, _VECTORS_AT_ONCE * lanes, widen_range)
        most, least = across_lanes("int32", "smax"), across_lanes("uint32", "umax")
        tiny, levels = tirx.const(float(TINY), "float32"), tirx.const(255, "float32")
        span = let(tirx.Select(most - least < tiny, tiny, most - least))
        is_finite = span < tirx.const(float("inf"), "float32")
        nan = tirx.const(float("nan"), "float32")
        scales.steps.store_scalar(row, tirx.Select(is_finite, span / levels, nan))
        scales.inverses.store_scalar(row, levels / span)
        scales.zeros.store_scalar(row, _nearest(tirx.abs(least) * scales.inverses.scalar(row), 1))

    def _convert_row(self, row: Expr, a: Memory, start: Expr) -> None:
        tiling, dot, lanes = self.tiling, self.tiling.dot, self.tiling.lanes
        if self.scales:
            inverse = let(splat(self.scales.inverses.scalar(row), "float32", lanes))
            zero = let(splat(self.scales.zeros.scalar(row), "int32", lanes))

        def converted(k: Expr, valid: int) -> Expr:
            value = self._smoothed(a, start, k, valid)
            if self.scales:
                level = (_nearest(value * inverse, lanes) + zero).astype(f"uint32x{lanes}")
                value = tirx.min(level, splat(255, "uint32", lanes)).astype(f"int32x{lanes}")
            if dot.sum_dtype == "int32":
                return value + splat(tiling.a_shift, "int32", lanes)
            if a.dtype == "bfloat16" and dot.a_dtype == "bfloat16":
                return replace(a, dtype="uint16", sum_dtype="uint16").load(start + k, valid)
            if dot.a_dtype == "bfloat16":
                return bfloat16_bits(dot, value, lanes)
            rounds = Functions("float32", lanes).round_to_bfloat16
            return rounds(let(value)) if tiling.gemm.compute_dtype else value

        def convert(target: Expr, k: Expr, count: int) -> None:
            for at in range(0, count, lanes):
                self.values.store(target + k + at, converted(k + at, count - at))

        target = let(row * tiling.copied_a_stride)
        each_run(tiling.gemm.k, _VECTORS_AT_ONCE * lanes, partial(convert, target))


def _nearest(value: Expr, lanes: int) -> Expr:
    """Round to int32 with ties to even, in one instruction that no multiplication can fuse with."""
    dtype = f"int32x{lanes}" if lanes > 1 else "int32"
    return tirx.call_llvm_pure_intrin(dtype, "llvm.lrint", value)
