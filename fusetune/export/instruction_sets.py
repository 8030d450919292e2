"""What an export needs of a processor, and in plain words which processors have that."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.devices import host
from fusetune.devices.target import VECTOR_UNITS, compute_capability, extensions_of, is_within
from fusetune.errors import InputError, suggest

_LEVELS = {
    "avx512": "x86-64 with AVX-512",
    "avx2": "x86-64 with AVX2",
    "sse4": "x86-64 with SSE4.2",
    "neon": "64-bit Arm with NEON",
}
# By a level or an extension. Of those that a build needs, the last in this order is the rarest.
_PROCESSORS = {
    "avx512": "Intel Skylake-SP or later Xeons, AMD Zen 4 or later",
    "avx2": "Intel Haswell or later Cores and Xeons, AMD Zen or later",
    "sse4": "Intel Nehalem or later, AMD Bulldozer or later",
    "neon": "any, such as AWS Graviton, Ampere Altra or Raspberry Pi 4",
    "avx512_vnni": "Intel Cascade Lake or later Xeons, AMD Zen 4 or later",
    "avx512_bf16": "Intel Cooper Lake, Sapphire Rapids or later Xeons, AMD Zen 4 or later",
    "avx_vnni": "Intel Alder Lake or later Cores, Sapphire Rapids or later Xeons, "
    "AMD Zen 5 or later",
    "dotprod": "Neoverse N1 or later, such as AWS Graviton2 or Ampere Altra, and Raspberry Pi 5",
}
_ORIN = 87  # NVIDIA doesn't promise that it runs the cubins of earlier GPUs
_GPUS = {
    75: "Turing, such as the T4 and RTX 20",
    80: "Ampere, such as the A100 and A30",
    86: "Ampere, such as the A10, A40 and RTX 30",
    _ORIN: "Jetson Orin",
    89: "Ada, such as the L4, L40S and RTX 40",
    90: "Hopper, such as the H100 and H200",
    100: "Blackwell, such as the B200",
    103: "Blackwell Ultra, such as the B300",
    110: "Jetson Thor",
    120: "Blackwell, such as the RTX 50",
    121: "Blackwell, such as the DGX Spark",
}


@dataclass(frozen=True)
class InstructionSet:
    """A level and some of its extensions, which is written as avx512+avx512_vnni."""

    level: str
    extensions: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: object, option: str) -> InstructionSet:
        """Read one that a user gave for `option`."""
        level, *extensions = (word.strip() for word in str(text).split("+"))
        if level not in VECTOR_UNITS:
            raise InputError(f"{option} has no level {level!r}. {suggest(level, [*VECTOR_UNITS])}")
        known = extensions_of(level)
        if unknown := [name for name in extensions if name not in known]:
            remedy = suggest(unknown[0], known) if known else "It has none."
            raise InputError(f"{option}: {level} has no extension {unknown[0]!r}. {remedy}")
        return cls(level, tuple(sorted({*extensions})))

    def __str__(self) -> str:
        return "+".join((self.level, *self.extensions))

    @property
    def rank(self) -> tuple[int, int]:
        """A key that sorts the best first."""
        return [*VECTOR_UNITS].index(self.level), -len(self.extensions)

    def includes(self, other: InstructionSet) -> bool:
        """Return whether every processor that has this one has the other."""
        return is_within(other.level, self.level) and {*other.extensions} <= {*self.extensions}

    def missing_here(self) -> list[str]:
        """Return what this machine's processor lacks of it."""
        return host.missing_features(self.level) or host.missing_extensions(self.extensions)

    @property
    def processors(self) -> str:
        needs = " and ".join((_LEVELS[self.level], *self.extensions))
        rarest = max((self.level, *self.extensions), key=[*_PROCESSORS].index)
        return f"{needs}: {_PROCESSORS[rarest]}"


def runs_on(built: str, device: str) -> bool:
    """Return whether a cubin for the architecture `built` runs on `device`.

    It also runs on later GPUs of its major version, unless its architecture ends in "a".
    """
    ours, theirs = compute_capability(built), compute_capability(device)
    return ours == theirs or (ours // 10 == theirs // 10 and ours < theirs and built[-1] != "a")


def gpus_for(arch: str) -> str:
    """Say which GPUs run a cubin of this architecture."""
    own = compute_capability(arch)
    later = [n for n in _GPUS if runs_on(arch, f"sm_{n}") and n != _ORIN]
    first, *others = (
        f"sm_{number}" + (f" ({_GPUS[number]})" if number in _GPUS else "")
        for number in sorted({own, *later})
    )
    also = f". Also, if their shared memory is enough, {', '.join(others)}" if others else ""
    return f"NVIDIA GPUs of {first}, with driver 580 or later{also}"
