"""The instructions with which each CPU multiplies narrow numbers and adds them into 32 bits."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.devices.target import CpuTarget


@dataclass(frozen=True)
class Dot:
    """An operation that adds `steps` products to each 32-bit lane of a vector of sums.

    A kernel must hold A as `a_dtype`, so that `steps` values make one word to broadcast. It must
    hold B as `b_dtype`, with each lane's `steps` values side by side. No sum saturates.
    `codegen/dots.py` emits it.
    """

    name: str
    a_dtype: str
    b_dtype: str
    sum_dtype: str
    steps: int
    extensions: tuple[str, ...] = ()

    @property
    def spare_registers(self) -> int:
        """Those for products that aren't yet added, and for values that LLVM loads early on Arm."""
        return {"pmaddwd": 1, "sdot": 4, "smlal": 14}.get(self.name, 0)


def dot_for(dtype: str, target: CpuTarget) -> Dot:
    """Return the target's fastest way to multiply bfloat16, or else 8-bit integers."""
    has = target.extensions
    if dtype == "bfloat16":
        if "avx512_bf16" in has:
            return Dot("dpbf16ps", "bfloat16", "bfloat16", "float32", 2, ("avx512_bf16",))
        return Dot("fma", "float32", "bfloat16", "float32", 1)
    for vnni in (each for each in has if each.endswith("vnni")):
        return Dot("dpbusd", "uint8", "int8", "int32", 4, (vnni,))
    if "dotprod" in has:
        return Dot("sdot", "int8", "int8", "int32", 4, ("dotprod",))
    # pmaddubsw would be faster on x86, but it saturates at 16 bits.
    return Dot(
        "pmaddwd" if target.unit.machine == "x86_64" else "smlal", "int16", "int8", "int32", 2
    )
