"""Build the library of an operator whose sizes vary. Runs in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusetune.devices.library import Library
from fusetune.devices.target import Target
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config
from fusetune.tuning.models.driver import Call, driver_source
from fusetune.tuning.models.linking import link_calls, within_piece
from fusetune.tuning.models.objects import compile_pieces
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.workload import Workload

_PACK_B = """
Kernel __tvm_ffi_{0}_pack_b;
int __tvm_ffi_pack_b(void* self, const Any* given, int32_t count, Any* result) {{
  return __tvm_ffi_{0}_pack_b(self, given, count, result);
}}
"""


def build(
    families: Sequence[Family],
    workload: Workload,
    target: Target,
    config: Config,
    folder: Path,
    sources: bool,
) -> Library:
    """Write a kernel.so whose function takes any size in range, and runs that size's piece."""
    cache = folder.parent / f"objects-{digest_of(target)}"  # which all of a run's builds share
    cache.mkdir(exist_ok=True)
    compiled = compile_pieces(workload, config, families, target, cache)
    first, *_ = objects = [built for _, built in compiled]
    assert all(each.arguments == first.arguments for each in objects), "one packing serves them all"
    operands = [(each, number, 0) for number, each in enumerate(first.arguments)]
    calls = [
        within_piece(Call(0, workload.name, built.function, operands), workload, piece, built)
        for piece, built in compiled
    ]
    alignment_bytes = workload.alignment_bytes(target)
    outputs = range(len(workload.inputs), len(first.arguments))
    source = driver_source(
        workload.function, first.arguments, calls, target.kind, alignment_bytes, outputs
    )
    source += _PACK_B.format(first.function) if first.packing else ""
    library = link_calls(workload.function, source, calls, objects, target, cache, folder)
    for each in objects if sources else ():
        each.copy_sources(cache, folder)
    return replace(library, packed_b=first.packing.layout if first.packing else None)
