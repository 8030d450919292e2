"""The wgmma family's knobs, rules and source."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from fusetune.arrays import ITEM_BYTES, ceil_div, round_up
from fusetune.devices.cuda.program import DeviceProgram, TensorMap
from fusetune.devices.cuda.ranges import at_largest, sure_factor
from fusetune.devices.cuda.source import C_TYPES, WARP_SIZE, source_beside, template_beside
from fusetune.devices.target import CudaTarget, compute_capability
from fusetune.errors import Problem
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.gpu import guesses, model, source
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm
from fusetune.operators.gemm.mma import pipelined
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import least, most
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space
from fusetune.workloads.graph.nodes import BYTES

_SLAB = 64  # rows of one wgmma, and columns of a panel of B
_ROW_BYTES = 128  # of the 128-byte swizzle, which is a tile's depth
_STEP_BYTES = 32  # along K, that one wgmma takes
_WARPGROUP = 128
_MAX_BOX = 256  # the longest side of a TMA box, and the most columns of one wgmma
_STORE_ROWS = 16
_SWIZZLE_ALIGNMENT, _BARRIER_BYTES, _TMA_ALIGNMENT = 1024, 8, 16
_SPARE_REGISTERS, _EPILOGUE_REGISTERS = 32, 8
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
_LARGEST_SIZE = 2**31 - 4 * _MAX_BOX  # TMA's coordinates are signed


def _depth(gemm: Gemm) -> int:
    return _ROW_BYTES // ITEM_BYTES[gemm.dtype]


def _column_step(gemm: Gemm) -> int:
    """Return what a tile's width is a multiple of: whole panels of B, and whole boxes of C."""
    return max(_SLAB, _ROW_BYTES // ITEM_BYTES[gemm.out_dtype])


def can_store(gemm: Gemm, config: Config) -> bool:
    """Return whether a config that is valid for another type of C is so for this one."""
    is_aligned = gemm.n * ITEM_BYTES[gemm.out_dtype] % _TMA_ALIGNMENT == 0
    return is_aligned and config["tile"][1] % _column_step(gemm) == 0


def _space(gemm: Gemm, target: CudaTarget) -> Space:
    def sides(size: int, step: int = _SLAB) -> range:
        return range(step, min(_MAX_BOX, round_up(size, step)) + 1, step)

    widths = sides(gemm.n, _column_step(gemm))
    choices = {
        "tile": tuple((rows, columns) for rows in sides(gemm.m) for columns in widths),
        "consumers": tuple(range(1, len(sides(gemm.m)) + 1)),
        "stages": (2, 3, 4, 5, 6, 8),
        "persistent": (True, False),
        "cluster": tuple(
            (down, across)
            for down, across in _CLUSTERS
            if (down - 1) * _SLAB < gemm.m and (across - 1) * _SLAB < gemm.n
        ),
        **guesses.tile_order_choices(gemm, target),
    }
    return guesses.modelled_space(
        gemm,
        target,
        choices,
        partial(_blocking, gemm, target),
        partial(_problems, gemm, target),
        partial(_signature, gemm, target),
        likely={"stages": [4], "persistent": [True], "raster": [8]},
        refined=["raster", "stages", "persistent", "split_k"],
    )


def _blocking(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    (rows, columns), consumers, stages = config["tile"], config["consumers"], config["stages"]
    down, across = config["cluster"]
    stage_bytes = (rows + columns) * _ROW_BYTES + 2 * _BARRIER_BYTES
    store_bytes = consumers * _WARPGROUP // WARP_SIZE * 2 * _STORE_ROWS * _ROW_BYTES
    # Each wgmma reads its slab of A and all of B from shared memory.
    read_cycles = rows / _SLAB * (_SLAB + columns) * _ROW_BYTES / model.SHARED_BYTES_PER_CYCLE
    math_cycles = rows * columns * _ROW_BYTES / 2 / target.chip.tensor_products_per_cycle
    losses = 1 + 0.05 / consumers  # a lone warpgroup leaves gaps between its steps
    fuses = bool(gemm.epilogue) and config["split_k"] == 1
    return Blocking(
        rows,
        columns,
        _depth(gemm),
        threads=consumers * _WARPGROUP + WARP_SIZE,
        registers=rows * columns // (consumers * _WARPGROUP)
        + _SPARE_REGISTERS
        + (_EPILOGUE_REGISTERS if fuses else 0),
        shared_bytes=_SWIZZLE_ALIGNMENT + stages * stage_bytes + store_bytes,
        split_k=config["split_k"],
        raster=model.band(
            config["raster"], ceil_div(gemm.m, rows * down), ceil_div(gemm.n, columns * across)
        ),
        step_cycles=max(math_cycles, 1.1 * read_cycles) * losses,
        steps_in_flight=stages - 2,  # a slot is released a step late
        cluster=(down, across),
        persistent=config["persistent"],
    )


def _signature(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    """Return a key that is equal for equivalent configs.

    Persistence makes no difference if all the blocks fit in one wave.
    """
    blocking = _blocking(gemm, target, config)
    one_wave = blocking.turns(gemm, target) <= blocking.resident(target)
    return replace(blocking, persistent=blocking.persistent and not one_wave)


def _problems(gemm: Gemm, target: CudaTarget, config: Config) -> list[Problem]:
    (rows, columns), consumers = config["tile"], config["consumers"]
    rules = [
        (
            "tile",
            rows % _SLAB or columns % _SLAB or max(rows, columns) > _MAX_BOX,
            "a wgmma tile's sides are 64, 128, 192 or 256.",
        ),
        (
            "tile",
            columns % _SLAB == 0 and columns % _column_step(gemm),
            f"a wgmma tile of {gemm.out_dtype} results has 128 or 256 columns.",
        ),
        (
            "consumers",
            rows % (_SLAB * consumers),
            f"{consumers} consumers can't share {rows} rows in slabs of 64.",
        ),
        ("stages", config["stages"] < 2, "wgmma needs at least 2 stages."),
        ("cluster", config["cluster"] not in _CLUSTERS, "a cluster's sides are 1 or 2."),
    ]
    broken = [Problem(knob, message) for knob, is_broken, message in rules if is_broken]
    return broken or model.problems(
        gemm, _blocking(gemm, target, config), target.shared_bytes, "tile", "stages"
    )


def _multiply(gemm: Gemm, columns: int) -> str:
    """Return the source of a function for one wgmma: 64 rows by `columns` by 32 bytes of K.

    It overwrites the sums unless its argument `adds` is set.
    """
    count, shape = columns // 2, f"m64n{columns}k{_STEP_BYTES // ITEM_BYTES[gemm.dtype]}"
    instruction = f"wgmma.mma_async.sync.aligned.{shape}.{source.product_types(gemm)}"
    operands = f"{source.registers(0, count)}, %{count}, %{count + 1}, p"
    if gemm.dtype not in BYTES:
        # Neither A nor B is negated, and each is flagged if its rows don't run along K.
        operands += f", 1, 1, {gemm.a_transposed:d}, {not gemm.b_transposed:d}"
    total, kind = C_TYPES[gemm.sum_dtype], source.sum_constraint(gemm)
    return f"""DEVICE void multiply({total} (&d)[{count}], Size a, Size b, int adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; {instruction} {operands}; }}"
      : {", ".join(f'"+{kind}"(d[{i}])' for i in range(count))}
      : "l"(a), "l"(b), "r"(adds));
}}
"""


def _lower(kernel: Gemm | FusedGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    return program(ImplicitGemm.of(kernel), target, config)


def _suits_every_size(gemm: Gemm, target: CudaTarget, split_k: int) -> bool:
    """Return whether rows are aligned for TMA throughout the ranges, and each share has a step."""
    sizes = gemm.m, gemm.n, gemm.k
    factors: dict[str, Any] = dict(zip("mnk", map(sure_factor, sizes), strict=True))
    return (
        not _declines(replace(gemm, **factors), target)
        and max(map(most, sizes)) <= _LARGEST_SIZE
        and ceil_div(least(gemm.k), _depth(gemm)) >= split_k
    )


def _nearest_mma(config: Config) -> Config:
    """Return the config of the mma kernel, in four warps, whose tiles are nearest to these."""
    i_factors, j_factors = ((1, 1, 2, 1, min(side, 2 * _SLAB) // 32) for side in config["tile"])
    return {
        **config,
        "i_factors": i_factors,
        "j_factors": j_factors,
        "k_factors": (1, 2, 1),
        "shared_scope": "shared.dyn",
        "stages": 3,
        "swizzle": True,
    }


def program(implicit: ImplicitGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    """Return the program for a config. TMA can't gather, so every matrix must be dense."""
    gemm = implicit.gemm
    if implicit.symbols and not _suits_every_size(gemm, target, config["split_k"]):
        return pipelined.program(implicit, target, _nearest_mma(config))
    blocking = _blocking(at_largest(gemm), target, config)
    rows, columns, (down, across) = blocking.rows, blocking.columns, blocking.cluster
    depth, item_bytes = blocking.depth, ITEM_BYTES[gemm.dtype]
    a, b, *operands, c = implicit.arrays(blocking.split_k)
    stored = source.stored_dtype(gemm, blocking.split_k)
    (a_rows, a_columns), (b_rows, b_columns) = (each.shape[-2:] for each in gemm.inputs[:2])
    a_box_rows = (depth if gemm.a_transposed else rows) // across
    b_box_rows = (columns if gemm.b_transposed else depth) // down
    c_box = (_ROW_BYTES // ITEM_BYTES[stored], _STORE_ROWS, 1)
    arguments: tuple[str | TensorMap, ...] = (
        TensorMap(a, gemm.dtype, (a_columns, a_rows, gemm.batch), (depth, a_box_rows, 1)),
        TensorMap(b, gemm.inputs[1].dtype, (b_columns, b_rows, gemm.batch), (depth, b_box_rows, 1)),
        *operands,
        TensorMap(c, stored, (gemm.n, gemm.m, gemm.batch * blocking.split_k), c_box),
    )
    cluster, resident = math.prod(blocking.cluster), blocking.resident(target)
    launch = replace(
        implicit.launch(arguments, blocking, blocking.shared_bytes),
        resident_blocks=resident if blocking.persistent else 0,
        cluster=cluster,
    )
    constants = {
        "SLABS": rows // (_SLAB * config["consumers"]),
        "CONSUMERS": config["consumers"],
        "BLOCK_N": columns,
        "STAGES": config["stages"],
        "CLUSTER_DOWN": down,
        "CLUSTER_ACROSS": across,
    }
    cluster_dims = f" __cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
    return source.assemble(
        implicit,
        blocking,
        launch,
        constants,
        f"#define CLUSTER_DIMS{cluster_dims}",
        source_beside(__file__, "hopper.cuh"),
        _multiply(gemm, columns),
        template_beside(
            __file__,
            "kernel.cu",
            depth=depth,
            step=_STEP_BYTES // item_bytes,
            item_bytes=item_bytes,
            slab_bytes="PANEL_BYTES" if item_bytes == 2 else _SLAB * _ROW_BYTES,
            sum=C_TYPES[gemm.sum_dtype],
            register=source.sum_constraint(gemm),
        ),
    )


def _declines(gemm: Gemm, target: CudaTarget) -> list[Problem]:
    found = source.mixed_problems("wgmma", gemm)
    if compute_capability(target.arch) != 90:
        found.append(Problem("target", f"wgmma needs sm_90a, and this is {target.arch}."))
    if gemm.dtype == "float32":
        return [*found, Problem("dtype", "wgmma takes float16, bfloat16 or int8, not float32.")]
    if gemm.dtype in BYTES and (gemm.a_transposed or not gemm.b_transposed):
        message = f"wgmma can't transpose {gemm.dtype}. It needs b_transposed, and no a_transposed."
        return [*found, Problem("a_transposed" if gemm.a_transposed else "b_transposed", message)]
    # The size that each array's rows run along, with the narrowest type that has such rows.
    a_along, b_along = "m" if gemm.a_transposed else "k", "k" if gemm.b_transposed else "n"
    rows = (a_along, gemm.dtype), ("n", gemm.out_dtype), (b_along, gemm.dtype)
    for name, dtype in dict(sorted(rows, key=lambda row: -ITEM_BYTES[row[1]])).items():
        if (size := getattr(gemm, name)) % (step := _TMA_ALIGNMENT // ITEM_BYTES[dtype]):
            found.append(Problem(name, f"TMA needs {name} to be a multiple of {step}, not {size}."))
    if max(gemm.m, gemm.n, gemm.k) > _LARGEST_SIZE:
        found.append(Problem("m", f"TMA needs m, n and k to be at most {_LARGEST_SIZE}."))
    return found


WGMMA = Family("wgmma", 1, "gemm", ("cuda",), _space, _lower, _declines, in_models=True)
