"""Winograd's algorithm for 3 × 3 windows, with 4 or 2.25 multiplications a pixel, not 9.

A band of patches is transformed, multiplied by each block of weights at every point, and
transformed back, all within L2. The weights are read once for each band, front to back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from fusetune.arrays import round_up
from fusetune.operators.conv.cpu.output import LINE_BYTES, Output
from fusetune.operators.conv.cpu.staging import Input, unravel
from fusetune.operators.conv.cpu.tile import Sums, each_band, each_panel, own_blocks
from fusetune.operators.conv.cpu.tiling import WINOGRAD, Tiling, patches
from fusetune.operators.conv.cpu.transforms import transforms
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    hold,
    larger,
    let,
    loop,
    smaller,
    splat,
)


@dataclass(frozen=True)
class _Matrices:
    """A thread's scratch: for each point, a matrix with a row for each patch of the band."""

    memory: Memory
    pitch: int
    size: int

    @classmethod
    def allocate(cls, tiling: Tiling, columns: int) -> _Matrices:
        def spread(size: int) -> int:
            """Round up to an odd number of cache lines, so that neighbours use different sets."""
            line = LINE_BYTES // 4
            return (round_up(size, line) // line | 1) * line

        pitch = spread(columns)
        size = spread(tiling.band_tiles * tiling.height * pitch)
        return cls(Memory.scratch(tiling.points * size, "float32", tiling.lanes), pitch, size)


def winograd(tiling: Tiling, source: Input, w: Memory, output: Output, thread: Expr) -> None:
    """Emit one thread's share of the convolution."""
    conv, block_columns = source.conv, tiling.block_panels * tiling.columns
    inputs = _Matrices.allocate(tiling, conv.in_channels)
    products = _Matrices.allocate(tiling, block_columns)
    written = Output(products.memory, products.pitch)

    def row_of_tiles(block: Expr, point: Expr, turn: Expr, row: Expr, height: int) -> None:
        start = let(point * inputs.size + (row - first) * inputs.pitch)
        rows = [(inputs.memory, start + n * inputs.pitch) for n in range(height)]

        def tile(place: Expr, width: int) -> None:
            panel = (block * tiling.points + point) * tiling.block_panels + place
            sums = Sums(tiling, w, panel, height, width, turn)
            sums.add(rows, ((conv.in_channels, 1),))
            column, whole = point * products.size + place * tiling.columns, round_up(width, w.lanes)
            written.write_tile(sums.registers, row - first, height, let(column), whole)

        each_panel(tiling, block, tile)

    with each_band(tiling, thread) as band:
        first, end = band.first_row(band.first), band.first_row(band.end)
        with loop(first, end) as patch:
            _transform_input(tiling, source, patch, inputs, let((patch - first) * inputs.pitch))
        with loop(*own_blocks(tiling, thread)) as block:
            with loop(0, tiling.points) as point:
                band.each_row_of_tiles(partial(row_of_tiles, block, point))
            with loop(first, end) as patch:
                row = let((patch - first) * products.pitch)
                _transform_output(tiling, output, patch, products, row, let(block * block_columns))


def _corner(tiling: Tiling, patch: Expr) -> tuple[Expr, Expr, Expr]:
    """Return a patch's image, and the row and column of its first pixel in y."""
    conv, side = tiling.conv, WINOGRAD[tiling.algorithm]
    image, down, across = unravel(patch, (conv.batch, *patches(conv, tiling.algorithm)))
    return image, let(down * side), let(across * side)


def _transform_input(
    tiling: Tiling, source: Input, patch: Expr, matrices: _Matrices, row: Expr
) -> None:
    conv, lanes, side = source.conv, tiling.lanes, WINOGRAD[tiling.algorithm]
    image, *corner = _corner(tiling, patch)

    def along(axis: int) -> list[tuple[Expr, Expr]]:
        """Return each line's offset and factor. Padding reads the nearest line, times zero."""
        found = []
        for n in range(side + 2):
            place, size = let(corner[axis] + n - conv.padding[axis]), conv.size[axis]
            offset = let(smaller(larger(place, 0), size - 1) * source.strides[1 + axis])
            last = (patches(conv, tiling.algorithm)[axis] - 1) * side + n - conv.padding[axis]
            if n >= conv.padding[axis] and below(last, size) is True:
                found.append((offset, None))
                continue
            inside = (
                place >= 0 and below(place, size)
                if isinstance(place, int)
                else (place >= 0) & below(place, size)
            )
            factor = float(inside) if isinstance(inside, bool) else let(inside.astype("float32"))
            found.append((offset, splat(factor, "float32", lanes)))
        return found

    def masked(vector: Expr, factor: Expr) -> Expr:
        return vector if factor is None else hold(vector * factor, "float32", lanes)

    downs, acrosses = along(0), along(1)

    def vector(channel: Expr, valid: int) -> None:
        start, halfway = let(image * source.strides[0] + channel), []
        for across, _ in acrosses:
            column = [masked(let(source.x.load(start + across + at, valid)), f) for at, f in downs]
            halfway.append([hold(each, "float32", lanes) for each in _forward(side, column, lanes)])
        for n, line in enumerate(zip(*halfway, strict=True)):
            inside = [masked(each, f) for each, (_, f) in zip(line, acrosses, strict=True)]
            for point, value in enumerate(_forward(side, inside, lanes), n * (side + 2)):
                matrices.memory.store(point * matrices.size + row + channel, value)

    each_run(conv.in_channels, lanes, vector)


def _transform_output(
    tiling: Tiling, output: Output, patch: Expr, matrices: _Matrices, row: Expr, first: Expr
) -> None:
    """Emit the transform of a patch's products, for the block that starts at channel `first`."""
    conv, lanes, side = tiling.conv, tiling.lanes, WINOGRAD[tiling.algorithm]
    (height, width), (image, top, left) = conv.out_size, _corner(tiling, patch)
    lines, pixels = (
        let(smaller(side, size - start)) if size % side != 0 else side
        for size, start in ((height, top), (width, left))
    )

    def vector(column: Expr, valid: int) -> None:
        halfway, sums = [], Memory.stack(side * side * lanes, "float32", lanes)
        for across in range(side + 2):
            points = range(across, tiling.points, side + 2)
            given = [let(matrices.memory.load(n * matrices.size + row + column)) for n in points]
            halfway.append([hold(each, "float32", lanes) for each in _back(side, given, lanes)])
        for n, line in enumerate(zip(*halfway, strict=True)):
            for at, value in enumerate(_back(side, line, lanes), n * side):
                sums.store(at * lanes, value)
        with loop(0, lines) as down, loop(0, pixels) as across:
            finish = output.row(let((image * height + top + down) * width + left + across))
            finish(first + column, sums.load((down * side + across) * lanes), valid)

    block_columns = tiling.block_panels * tiling.columns
    left_over = let(conv.out_channels - first)
    with loop(0, smaller(block_columns, left_over) // lanes) as whole:
        vector(let(whole * lanes), lanes)
    if rest := conv.out_channels % lanes:
        branch(left_over < block_columns, lambda: vector(let(left_over - rest), rest))


def _combined(factors: Sequence[float], vectors: Sequence[Expr], lanes: int) -> Expr:
    """Return a sum of multiples of vectors, in the order that gives multiply-adds."""
    pairs = sorted((pair for pair in zip(factors, vectors, strict=True) if pair[0]), key=_is_scaled)
    terms = (each if f == 1 else each * splat(float(f), "float32", lanes) for f, each in pairs)
    return reduce(add, terms)


def _is_scaled(pair: tuple[float, Expr]) -> bool:
    return pair[0] != 1


def _forward(side: int, line: Sequence[Expr], lanes: int) -> list[Expr]:
    """Apply Bᵀ. The rows for p and −p are the sum and the difference of the same two parts."""
    zero, *pairs, infinity = transforms(side).of_input
    values = [_combined([*zero], line, lanes)]
    for row in pairs[::2]:
        even, odd = (
            hold(_combined([*row[n::2]], line[n::2], lanes), "float32", lanes) for n in range(2)
        )
        values += [even + odd, even - odd]
    return [*values, _combined([*infinity], line, lanes)]


def _back(side: int, line: Sequence[Expr], lanes: int) -> list[Expr]:
    """Apply Aᵀ. Even rows take the sum of the values at p and −p, and odd rows their difference."""
    pairs = [*zip(line[1:-1:2], line[2:-1:2], strict=True)]
    sums = [hold(a + b, "float32", lanes) for a, b in pairs]
    differences = [hold(a - b, "float32", lanes) for a, b in pairs]
    return [
        _combined(
            [row[0], *row[1::2]], [line[0], *(differences if n % 2 else sums), line[-1]], lanes
        )
        for n, row in enumerate(transforms(side).of_output)
    ]
