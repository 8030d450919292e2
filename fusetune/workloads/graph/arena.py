"""Place the values that pass between kernels in one workspace, reusing the space of dead ones."""

from __future__ import annotations

from fusetune.arrays import round_up
from fusetune.sizes import most
from fusetune.workloads.graph.fusion import FusedGraph

ALIGNMENT_BYTES = 256


def plan_workspace(program: FusedGraph) -> tuple[dict[str, int], int]:
    """Return each value's offset in the workspace, and the workspace's size, in bytes.

    A value takes the lowest gap that fits, since that is the likeliest to be in cache. If its
    size varies, it has room for the largest.
    """
    last_read = {place.value: step for step in program.steps for place in step.reads}
    offsets: dict[str, int] = {}
    live: dict[str, tuple[int, int]] = {}
    total = ALIGNMENT_BYTES
    for step in program.steps:
        if step.writes not in program.graph.outputs:
            size = round_up(most(program.graph.nodes[step.writes].argument.nbytes), ALIGNMENT_BYTES)
            start = 0
            for taken, end in sorted(live.values()):
                if start + size <= taken:
                    break
                start = end
            offsets[step.writes], live[step.writes] = start, (start, start + size)
            total = max(total, start + size)
        live = {name: span for name, span in live.items() if last_read.get(name, step) is not step}
    return offsets, total
