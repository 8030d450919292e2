"""A tile of sums in vector registers, which GEMMs and convolutions add outer products to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusetune.spaces.codegen.vector import Expr, Memory, let, splat


def zeroed(vectors: int, dtype: str, lanes: int) -> Memory:
    sums = Memory.stack(vectors * lanes, dtype, lanes)
    for vector in range(vectors):
        sums.store(vector * lanes, splat(0, dtype, lanes))
    return sums


def add_outer_product(sums: Memory, a_values: Iterable[Expr], b_vectors: Sequence[Expr]) -> None:
    """Add to each row of the tile its value of A times the vectors of B."""
    for row, value in enumerate(a_values):
        a_vector = let(splat(value, sums.dtype, sums.lanes))
        for place, b_vector in enumerate(b_vectors):
            at = (row * len(b_vectors) + place) * sums.lanes
            sums.store(at, a_vector * b_vector + sums.load(at))
