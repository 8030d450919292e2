"""The knobs, rules and first guesses of attention on the CPU."""

from __future__ import annotations

from functools import lru_cache, partial

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.attention.cpu.blocking import FEATURES, QUERIES, Blocking
from fusetune.operators.attention.cpu.model import analyse
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.cpu.shapes import thread_counts, up_to
from fusetune.spaces.family import Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_KEY_BLOCKS = (32, 48, 64, 96, 128, 192, 256, 384, 512)
_USUAL_KEY_BLOCK = {QUERIES: 96, FEATURES: 32}
_MOST_KEY_BLOCK, _MOST_UNROLL = 4096, 16
_HEIGHTS, _MOST_WIDTH = (4, 5, 6, 8, 12), 5
_NARROW_HEIGHTS = (4, 8)  # which divide a block of keys
_FEW_ROWS = 16  # with more queries for each head of k, vectors along the features never win
_CACHE_SIZE = 4096


@lru_cache(8)  # so that the search and the cost model share its analyses
def attention_space(attention: Attention, target: CpuTarget) -> Space:
    rows, length = attention.group * attention.length, attention.kv_length
    is_narrow = bool(attention.compute_dtype)
    counts = thread_counts(target.threads)
    blocks = up_to(_KEY_BLOCKS, length)
    directions = (QUERIES, FEATURES) if rows <= _FEW_ROWS and not is_narrow else (QUERIES,)
    tiles = _tiles(rows, _NARROW_HEIGHTS if is_narrow else _HEIGHTS, target)
    choices: dict[str, tuple[object, ...]] = {
        "vectors_along": directions,
        "key_block": blocks,
        "fetch_ahead": (False, True),
        "thread_count": tuple(counts),
    }
    for_tiles: dict[str, tuple[object, ...]] = {
        "score_tile": tiles,
        "tile_unroll": (1, 2, 4),
        "copy_kv": (False, True) if attention.dtype == "float32" else (True,),
    }
    if is_narrow:  # its arithmetic fixes the block, and it always packs k and v
        del choices["key_block"], for_tiles["copy_kv"]
    fit = partial(Blocking.fit, attention, target)
    analysed = lru_cache(_CACHE_SIZE)(partial(analyse, target=target))

    def estimate_ms(config: Config) -> float:
        return analysed(fit(config)).estimate_ms

    usual = {"tile_unroll": 4, "copy_kv": False, "fetch_ahead": True}
    likely = (
        {"vectors_along": along, "key_block": _USUAL_KEY_BLOCK[along], "score_tile": tile}
        for along in directions
        for tile in tiles[: None if along == QUERIES else 1]
    )
    starts = ({**usual, **each, "thread_count": count} for each in likely for count in counts)
    ranked = sorted(starts, key=estimate_ms)
    best, when = ranked[0], (("vectors_along", (QUERIES,)),)
    knobs = tuple(
        Knob(name, values, Knob(name, values, values[0]).closest(best[name]), when)
        for group, when in ((choices, ()), (for_tiles, when))
        for name, values in group.items()
    )
    changes: list[Config] = [{"key_block": 192}, {"key_block": 48}, {"fetch_ahead": False}]
    if is_narrow:
        changes = [{"fetch_ahead": False}, {"tile_unroll": 2}]
    guesses = [*ranked[1:2], *({**best, **change} for change in changes), *ranked[2:3]]
    return Space(
        knobs,
        problems=partial(_problems, target),
        features=lambda config: analysed(fit(config)).features,
        estimate_ms=estimate_ms,
        signature=fit,
        guesses=tuple(map(Space(knobs).snap, guesses)),
    )


def _registers(height: int, width: int) -> int:
    """Count a tile's vector registers: its sums, a row of q or weights, and a value of k or v."""
    return height * width + width + 1


def _tiles(rows: int, heights: tuple[int, ...], target: CpuTarget) -> tuple[tuple[int, int], ...]:
    """Return the two tallest tiles that fit the registers, for each useful width."""
    vectors = ceil_div(rows, target.unit.lanes)
    widths = {ceil_div(vectors, ceil_div(vectors, n)) for n in range(2, _MOST_WIDTH + 1)}
    fitting = (
        [
            (height, width)
            for height in heights
            if _registers(height, width) <= target.unit.registers
        ]
        for width in widths
    )
    return tuple(sorted(tile for tiles in fitting for tile in tiles[-2:]))


def _problems(target: CpuTarget, config: Config) -> list[Problem]:
    limits = {
        "key_block": _MOST_KEY_BLOCK,
        "tile_unroll": _MOST_UNROLL,
        "thread_count": target.threads,
    }
    found = [
        Problem(name, f"{name} is at most {most}.")
        for name, most in limits.items()
        if config.get(name, 1) > most
    ]
    height, width = config.get("score_tile", (1, 1))
    if (needed := _registers(height, width)) > (registers := target.unit.registers):
        message = f"score_tile {height} × {width} needs {needed} vector registers"
        found.append(Problem("score_tile", f"{message}, but {target.isa} has {registers}."))
    return found


def _lower(kernel: Attention | FusedAttention, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.attention.cpu.kernel import attention_module

    blocking = Blocking.fit(kernel.tuned_as, target, config)
    module = attention_module(FusedAttention.of(kernel), kernel.arguments, blocking)
    return Program(module, "tirx", extensions=blocking.dot.extensions if blocking.dot else ())


ATTENTION_CPU = Family(
    "attention_cpu", 1, "attention", ("cpu",), attention_space, _lower, in_models=True
)
