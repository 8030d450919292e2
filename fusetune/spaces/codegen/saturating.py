"""Round float32 vectors to 8-bit integers with x86's packing instructions."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import Expr, let
from fusetune.workloads.graph.nodes import BYTES

PACKED_VECTORS = 4  # which make one vector of bytes
_CONVERSIONS = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_PACKS = {4: "sse2.{}.128", 8: "avx2.{}", 16: "avx512.{}.512"}
_USUAL_ROUNDING = 4  # as AVX-512 encodes it


def saturated_bytes(vectors: Sequence[Expr], dtype: str, lanes: int) -> Expr:
    """Do as `Functions.saturate` does to up to four vectors, and join them as 4 × lanes bytes.

    NaN and whatever overflows convert to the least int32, so only the upper limit is applied first.
    """
    functions, words = Functions("float32", lanes), f"int32x{lanes}"

    def call(result: str, name: str, *arguments: Expr) -> Expr:
        return let(tirx.call_llvm_pure_intrin(result, f"llvm.x86.{name}", *arguments))

    def rounded(x: Expr) -> Expr:
        capped = functions.at_most(functions.hold(x), functions.constant(BYTES[dtype][1]))
        unmasked = tirx.const(-1, "int16"), tirx.const(_USUAL_ROUNDING, "int32")
        rest = (tirx.Broadcast(tirx.const(0, "int32"), lanes), *unmasked) if lanes == 16 else ()
        return call(words, _CONVERSIONS[lanes], capped, *rest)

    def pack(name: str, result: str, pair: Sequence[Expr]) -> Expr:
        return call(result, _PACKS[lanes].format(name), pair[0], pair[-1])

    whole = list(map(rounded, vectors))
    pairs = (whole[at : at + 2] for at in range(0, len(whole), 2))
    halves = [pack("packssdw", f"int16x{2 * lanes}", pair) for pair in pairs]
    packed = pack("packuswb" if dtype == "uint8" else "packsswb", f"{dtype}x{4 * lanes}", halves)
    # The packs work within each 128 bits, which leaves the vectors' words interleaved.
    order = [4 * block + vector for vector in range(4) for block in range(lanes // 4)]
    in_order = tirx.Shuffle([tirx.reinterpret(words, packed)], order)
    return tirx.reinterpret(f"{dtype}x{4 * lanes}", in_order)
