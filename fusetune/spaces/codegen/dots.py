"""Emit the dot-product instructions of `spaces/dots.py`.

Narrow values travel as vectors of int32, whatever they hold, since TVM would widen bfloat16.
"""

from __future__ import annotations

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from fusetune.spaces.codegen.vector import Expr, Memory, index, let, rounded_to_bfloat16, splat
from fusetune.spaces.dots import Dot

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}

# TVM turns bfloat16 arguments into float32, so these are written in LLVM's IR, and inlined.
_BFLOAT16_IR = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)

define <16 x float> @fusetune_dpbf16ps(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %z = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %sums, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %z
}

define <16 x i16> @fusetune_cvtneps2bf16(<16 x float> %x) {
  %y = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %z = bitcast <16 x bfloat> %y to <16 x i16>
  ret <16 x i16> %z
}
"""


def declare(dot: Dot) -> None:
    """Emit what the instruction needs. Call this once in a function, after its parameters."""
    if dot.name == "dpbf16ps":
        with T.attr(0, "pragma_import_llvm", _BFLOAT16_IR):
            T.evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))


def bfloat16_bits(dot: Dot, values: Expr, lanes: int) -> Expr:
    """Round float32 values to bfloat16, as a vector of uint16. Subnormals may become zero."""
    if dot.name == "dpbf16ps":
        return tirx.call_pure_extern("uint16x16", "fusetune_cvtneps2bf16", values)
    bits = rounded_to_bfloat16(let(values), lanes) >> splat(16, "uint32", lanes)
    return bits.astype(f"uint16x{lanes}")


def _elements(memory: Memory, at: Expr, count: int) -> Expr:
    """Load elements as they are stored."""
    return tirx.BufferLoad(
        memory.buffer, [tirx.Ramp(index(at), index(1), count) if count > 1 else index(at)]
    )


def broadcast_a(dot: Dot, a: Memory, at: Expr) -> Expr:
    """Load `dot.steps` values of A, which holds `dot.a_dtype`, into every lane."""
    return splat(tirx.reinterpret("int32", _elements(a, at, dot.steps)), "int32", a.lanes)


def load_b(dot: Dot, b: Memory, at: Expr) -> Expr:
    """Load `dot.steps` values for each lane from B, which holds `dot.b_dtype`."""
    values, words = _elements(b, at, dot.steps * b.lanes), f"int32x{b.lanes}"
    if dot.name == "fma":
        return values.astype(words) << splat(16, "int32", b.lanes)
    if dot.a_dtype == "int16":
        values = values.astype(f"int16x{2 * b.lanes}")
    return tirx.reinterpret(words, values)


def add_dot(dot: Dot, sums: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
    """Return the sums, with each lane's products of `a` and `b` added."""

    def both_as(dtype: str) -> list[Expr]:
        return [tirx.reinterpret(f"{dtype}x{dot.steps * lanes}", each) for each in (a, b)]

    def call(name: str, *arguments: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(f"{dot.sum_dtype}x{lanes}", f"llvm.{name}", *arguments)

    if dot.name == "dpbusd":
        return call(f"x86.avx512.vpdpbusd.{32 * lanes}", sums, *both_as("int8"))
    if dot.name == "dpbf16ps":
        return tirx.call_pure_extern("float32x16", "fusetune_dpbf16ps", sums, a, b)
    if dot.name == "sdot":
        return call("aarch64.neon.sdot", sums, *both_as("int8"))
    if dot.name == "pmaddwd":
        return sums + call(f"x86.{_PMADDWD[lanes]}", *both_as("int16"))
    if dot.name == "fma":
        a, b = both_as("float32")
        return a * b + sums
    a, b = (each.astype(f"int32x{2 * lanes}") for each in both_as("int16"))
    products = let(a * b)
    evens, odds = (tirx.Shuffle([products], [*range(n, 2 * lanes, 2)]) for n in (0, 1))
    return sums + evens + odds
