"""Put an attention kernel's source together: its constants, its arrays and its template."""

from __future__ import annotations

from collections.abc import Mapping

from fusetune.arrays import Argument, ceil_div
from fusetune.devices.cuda.program import WORKSPACE, DeviceProgram, Launch
from fusetune.devices.cuda.source import C_TYPES, source_beside
from fusetune.devices.target import CudaTarget
from fusetune.operators.attention.cuda.model import Tiling
from fusetune.operators.attention.cuda.scores import aligned_run, scores_source
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.spaces.cuda.formula import address, formula_source
from fusetune.workloads.graph.layout import Layout, stride_of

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
    constants = {
        **_sizes(fused),
        "HAS_VIEWS": kernel is fused,
        "WARPS": tiling.warps,
        "WARP_ROWS": tiling.warp_rows,
        "BLOCK_KEYS": tiling.keys,
        "SPLITS": tiling.splits,
        "BAND": tiling.band(target),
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
        *(f"constexpr unsigned {name} = {value:d};" for name, value in constants.items()),
        f"constexpr int DIAGONAL = {attention.diagonal or 0};\n",
        *(_array(name, attention.dtype, layout) for name, layout in layouts.items()),
        source_beside(__file__, "operands.cuh"),
        scores_source(fused),
        source_beside(__file__, "softmax.cuh"),
        *parts,
    ]
    arguments = (*inputs, WORKSPACE if is_split else output)
    grid = (tiling.blocks // tiling.slices, tiling.slices)
    attend = Launch("attend", arguments, grid, (tiling.threads, 1), tiling.shared_bytes)
    if not is_split:
        return DeviceProgram("\n".join(pieces), (attend,))
    blocks = ceil_div(attention.output.size, _COMBINE_THREADS)
    combine = Launch("combine", (WORKSPACE, output), (blocks, 1), (_COMBINE_THREADS, 1))
    source = "\n".join([*pieces, source_beside(__file__, "combine.cu")])
    return DeviceProgram(
        source, (attend, combine), Argument(WORKSPACE, (tiling.partial_sums,), "float32")
    )


def _sizes(fused: FusedAttention) -> dict[str, int]:
    attention = fused.attention
    return {
        "BATCH": attention.batch,
        "KV_HEADS": attention.kv_heads,
        "GROUP": attention.group,
        "QUERIES": attention.length,
        "KEYS": attention.kv_length,
        "HEAD": attention.head_size,
        "CAUSAL": attention.diagonal is not None and not fused.scores_are_causal,
        "CLEARS_MASKED": fused.guard != "none",
        "CLEARS_NAN": fused.guard == "nan",
    }


def _array(name: str, dtype: str, layout: Layout) -> str:
    """Return a struct with the strides of q, k, v or y, and the features that move at once."""
    batch, head, position, feature = layout.axes
    return f"""struct {name} {{
  static constexpr unsigned RUN = {aligned_run(dtype, feature, batch, head, position)};
  static constexpr Size POSITION = {stride_of(position)}, FEATURE = {stride_of(feature)};
  static DEVICE Size head(Size batch, Size head) {{
    return {address(batch, "batch")} + {address(head, "head")};
  }}
}};
"""
