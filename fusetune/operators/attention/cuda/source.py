"""Put an attention kernel's source together: its constants, its arrays and its template."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from fusetune.arrays import Argument
from fusetune.devices.cuda.program import WORKSPACE, DeviceProgram, Launch
from fusetune.devices.cuda.ranges import (
    at_largest,
    c_size,
    extents_source,
    require_countable,
    sizes_source,
    steps_over,
    with_sizes,
)
from fusetune.devices.cuda.source import C_TYPES, source_beside
from fusetune.devices.target import CudaTarget
from fusetune.operators.attention.cuda.model import Tiling, matrix_rows
from fusetune.operators.attention.cuda.scores import aligned_run, scores_source
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.sizes import symbols_of
from fusetune.spaces.cuda.formula import address, formula_source
from fusetune.workloads.graph.layout import Layout

_COMBINE_THREADS = 128


def assemble(
    kernel: Attention | FusedAttention,
    target: CudaTarget,
    tiling: Tiling,
    constants: Mapping[str, int],
    *parts: str,
) -> DeviceProgram:
    """Join the preamble and `parts` into a program.

    A split of the keys adds a workspace, and a second launch that combines the shares.
    """
    fused, is_split = FusedAttention.of(kernel), tiling.splits > 1
    attention, (*inputs, output) = fused.attention, (each.name for each in kernel.arguments)
    symbols, diagonal = symbols_of(fused), 0 if attention.diagonal is None else attention.diagonal
    constants = {
        **_constants(fused),
        "HAS_VIEWS": kernel is fused,
        "WARPS": tiling.warps,
        "WARP_ROWS": tiling.warp_rows,
        "BLOCK_KEYS": tiling.keys,
        "SPLITS": tiling.splits,
        "BAND": replace(tiling, attention=at_largest(attention)).band(target),
        "SHARED_BYTES": tiling.shared_bytes,
        "COMBINE_THREADS": _COMBINE_THREADS,
        **constants,
    }
    layouts = {"Q": fused.q, "K": fused.k, "V": fused.v, "Y": fused.y}
    pieces = [
        f"// {attention.name}",
        formula_source(),
        f"using Item = {C_TYPES[attention.dtype]};",
        f"using Stored = {'float' if is_split else 'Item'};",
        sizes_source(symbols),
        extents_source(_extents(attention)),
        *(f"constexpr unsigned {name} = {value:d};" for name, value in constants.items()),
        f"#define DIAGONAL (int)({c_size(diagonal)})\n",
        *(_array(name, attention.dtype, layout) for name, layout in layouts.items()),
        source_beside(__file__, "operands.cuh"),
        scores_source(fused),
        source_beside(__file__, "softmax.cuh"),
        *parts,
    ]
    arguments = with_sizes(symbols, *inputs, WORKSPACE if is_split else output)
    require_countable("batch × heads × length", math.prod(attention.scores_shape[:3]))
    grid = (tiling.blocks // tiling.slices, tiling.slices)
    attend = Launch("attend", arguments, grid, (tiling.threads, 1), tiling.shared_bytes)
    if not is_split:
        return DeviceProgram("\n".join(pieces), (attend,))
    blocks = steps_over(attention.output.size, _COMBINE_THREADS)
    arguments = with_sizes(symbols, WORKSPACE, output)
    combine = Launch("combine", arguments, (blocks, 1), (_COMBINE_THREADS, 1))
    source = "\n".join([*pieces, source_beside(__file__, "combine.cu")])
    return DeviceProgram(
        source, (attend, combine), Argument(WORKSPACE, (tiling.partial_sums,), "float32")
    )


def _extents(attention: Attention) -> dict[str, int]:
    """Return the sizes that may vary."""
    return {
        "BATCH": attention.batch,
        "KV_HEADS": attention.kv_heads,
        "QUERIES": attention.length,
        "KEYS": attention.kv_length,
        "ROWS": matrix_rows(attention),
    }


def _constants(fused: FusedAttention) -> dict[str, int]:
    attention = fused.attention
    return {
        "GROUP": attention.group,
        "HEAD": attention.head_size,
        "CAUSAL": attention.diagonal is not None and not fused.scores_are_causal,
        "CLEARS_MASKED": fused.guard != "none",
        "CLEARS_NAN": fused.guard == "nan",
    }


def _array(name: str, dtype: str, layout: Layout) -> str:
    """Return a struct with the strides of q, k, v or y, and the features that move at once."""
    batch, head, position, feature = layout.axes
    position_stride, feature_stride = (
        c_size(runs[0][1] if runs else 1) for runs in (position, feature)
    )
    return f"""struct {name} {{
  static constexpr unsigned RUN = {aligned_run(dtype, feature, batch, head, position)};
  static DEVICE Size position(Sizes sizes) {{ return {position_stride}; }}
  static DEVICE Size feature(Sizes sizes) {{ return {feature_stride}; }}
  static DEVICE Size head(Sizes sizes, Size batch, Size head) {{
    return {address(batch, "batch")} + {address(head, "head")};
  }}
}};
"""
