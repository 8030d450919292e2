"""The configs that share out the sizes of a kernel whose sizes vary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

PIECES = "pieces"  # the one key of a config that holds several
NO_LIMIT = 2**62


class Piece(NamedTuple):
    """A config, which runs while the kernel's `deciding_size` is from `least` to `most`."""

    least: int
    most: int
    config: Any


def pieces_of(config: Any) -> list[Piece]:
    """Return a config's pieces, which between them take every size. A plain config is one."""
    listed = config.get(PIECES, [{"from": 0, "config": config}])
    ends = [*(each["from"] - 1 for each in listed[1:]), NO_LIMIT]
    return [
        Piece(each["from"], end, each["config"]) for each, end in zip(listed, ends, strict=True)
    ]


def joined(starts: Sequence[tuple[int, Any]]) -> Any:
    """Return the config that runs each of these from its size on. The first size must be 0."""
    if len(starts) == 1:
        return starts[0][1]
    return {PIECES: [{"from": start, "config": config} for start, config in starts]}
