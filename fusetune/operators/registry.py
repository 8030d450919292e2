"""The registrations of the built-in operators: their workloads, families and patterns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import TypeVar

from fusetune.operators.attention.cpu.space import ATTENTION_CPU
from fusetune.operators.attention.cuda.families import ATTENTION_CUDA_FAMILIES
from fusetune.operators.attention.pattern import find_attention, match_attention
from fusetune.operators.attention.workload import Attention
from fusetune.operators.conv.cpu.space import CONV
from fusetune.operators.conv.cuda.families import CUDA_FAMILIES
from fusetune.operators.conv.dots.space import CONV_DOT
from fusetune.operators.conv.pattern import match_conv
from fusetune.operators.conv.workload import Conv
from fusetune.operators.elementwise.family import ELEMENTWISE
from fusetune.operators.elementwise.workload import Elementwise
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.dots.space import CPU_DOT
from fusetune.operators.gemm.grouped.space import CPU_GROUPED
from fusetune.operators.gemm.mma.plain import MMA_SCHEDULE
from fusetune.operators.gemm.mma.space import MMA
from fusetune.operators.gemm.pattern import match_gemm
from fusetune.operators.gemm.simt.space import SIMT
from fusetune.operators.gemm.tiled.space import TILED
from fusetune.operators.gemm.wgmma.space import WGMMA
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.pooling.kernel import POOL, match_pool
from fusetune.operators.rows.concat import CONCAT, match_concat
from fusetune.operators.rows.family import ROWS
from fusetune.operators.rows.pattern import match_rows
from fusetune.operators.tir.space import LOOPS
from fusetune.operators.tir.workload import Tir
from fusetune.spaces.family import Family
from fusetune.workloads.graph.kernels import Step
from fusetune.workloads.graph.nodes import Graph, Node
from fusetune.workloads.graph.patterns import Finder, Pattern, Patterns
from fusetune.workloads.workload import Workload

T = TypeVar("T")


def _by(key: str, *registered: T) -> dict[str, T]:
    found = {getattr(each, key): each for each in registered}
    assert len(found) == len(registered), f"two registrations have the same {key}"
    return found


# The workloads that a spec can name, by their `op`.
WORKLOADS: dict[str, type[Workload]] = _by("op", Gemm, Conv, Attention, Elementwise)
# Those that a spec gives by a file, and not by sizes. A bundle can hold these too.
FROM_FILES: dict[str, type[Workload]] = _by("op", Tir)
# Where two families' estimates tie or are missing, the search starts with the earlier one.
FAMILIES = _by(
    "name",
    CPU_DOT,
    CPU_GROUPED,
    CPU,
    WGMMA,
    MMA,
    MMA_SCHEDULE,
    SIMT,
    TILED,
    CONV_DOT,
    CONV,
    *CUDA_FAMILIES,
    ATTENTION_CPU,
    *ATTENTION_CUDA_FAMILIES,
    ELEMENTWISE,
    POOL,
    CONCAT,
    ROWS,
    LOOPS,
)
# The first pattern that matches a group of a model's operators makes its kernel. `match_rows` takes
# nearly any group of floats, so it stays last.
PATTERNS: tuple[Pattern, ...] = (
    match_gemm,
    match_conv,
    match_pool,
    match_attention,
    match_concat,
    match_rows,
)
# These find the groups that can't be reached by adding one node at a time.
FINDERS: tuple[Finder, ...] = (find_attention,)
# Its knobs can be pinned in any model, since a decision may make or remove a model's matmuls.
ANY_MATMUL = Gemm(64, 64, 64, dtype="float16")


def families_for(operator: str, target_kind: str) -> tuple[Family, ...]:
    return tuple(
        f for f in FAMILIES.values() if f.operator == operator and target_kind in f.targets
    )


def model_families(target_kind: str) -> tuple[Family, ...]:
    """Return the families, of every operator, that a model's kernels may come from."""
    return tuple(
        each for each in FAMILIES.values() if each.in_models and target_kind in each.targets
    )


@cache
def patterns_for(target_kind: str) -> Patterns:
    """Return the patterns, each of which now passes over a kernel that no family can lower."""
    served = {family.operator for family in model_families(target_kind)}

    def if_served(match: Pattern, graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
        step = match(graph, group, on_gpu)
        return step if step and step.kernel.op in served else None

    return Patterns(tuple(partial(if_served, match) for match in PATTERNS), FINDERS)


def workload_named(name: str) -> Workload | None:
    """Return the built-in workload that has this name in stored results, if any."""
    return next(filter(None, (kind.from_name(name) for kind in WORKLOADS.values())), None)
