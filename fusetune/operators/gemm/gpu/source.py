"""Put a kernel's source together: its constants, the shared headers and its template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusetune.arrays import Argument
from fusetune.devices.cuda.program import WORKSPACE, DeviceProgram, Launch, TensorMap
from fusetune.devices.cuda.ranges import extents_source, sizes_source, steps_over, with_sizes
from fusetune.devices.cuda.source import C_TYPES, source_beside, template_beside
from fusetune.errors import Problem
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import Symbol, symbols_of
from fusetune.spaces.cuda.epilogue import epilogue_source, output_run
from fusetune.spaces.cuda.formula import formula_source
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.layout import Layout, stride_of

KERNEL = "multiply_tiles"
PTX_TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int8": "s8",
    "uint8": "u8",
    "int32": "s32",
}
_FINISH_THREADS = 256


def registers(first: int, count: int) -> str:
    """Return a vector operand of inline PTX, such as "{%0, %1}"."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def product_types(gemm: Gemm) -> str:
    """Return the types of the sums, of A and of B, as an instruction's name has them."""
    return ".".join(PTX_TYPES[each] for each in (gemm.sum_dtype, gemm.dtype, gemm.inputs[1].dtype))


def sum_constraint(gemm: Gemm) -> str:
    """Return the letter by which inline PTX asks for a register that holds a sum."""
    return "f" if gemm.sum_dtype == "float32" else "r"


def is_scaled(gemm: Gemm) -> bool:
    """Return whether integer sums go through a float32 epilogue."""
    return gemm.sum_dtype != gemm.epilogue_dtype


def mixed_problems(family: str, gemm: Gemm) -> list[Problem]:
    """Return a problem if the GEMM rounds A or unpacks B as it reads them, as no GPU's does."""
    keys = [key for key in ("b_dtype", "compute_dtype") if getattr(gemm, key)]
    return [
        Problem(key, f"{family} takes no {key}. Give a and b in one dtype.") for key in keys[:1]
    ]


def stored_dtype(gemm: Gemm, split_k: int) -> str:
    """Return the type that the main kernel stores: C's, or that of the sums if K is split."""
    return gemm.out_dtype if split_k == 1 else gemm.sum_dtype


@dataclass(frozen=True)
class ImplicitGemm:
    """A computation that the templates run as a GEMM: a GEMM itself, or a convolution.

    `gemm` gives the sizes and types. `output` and the epilogue's operands have two axes, in which
    the batch's entries lie one below another, or else `side_by_side`.
    """

    gemm: Gemm
    title: str
    names: tuple[str, ...]  # of A, B, the epilogue's operands and C
    output: Layout
    epilogue: Formula
    side_by_side: bool = False
    matrix_a: str = ""  # C++ that defines MatrixA, as in matrices.cuh, if A isn't dense

    @classmethod
    def of(cls, kernel: Gemm | FusedGemm) -> ImplicitGemm:
        fused = kernel if isinstance(kernel, FusedGemm) else FusedGemm.plain(kernel)
        gemm, names = kernel.tuned_as, tuple(each.name for each in kernel.arguments)
        output = Layout.dense((gemm.batch * gemm.m, gemm.n))
        return cls(gemm, gemm.name, names, output, fused.epilogue)

    @property
    def result(self) -> Operand:
        return Operand(self.gemm.out_dtype, self.output)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_of(self)

    def launch(
        self, arguments: Sequence[str | TensorMap], blocking: Blocking, shared_bytes: int
    ) -> Launch:
        """Return the main kernel's launch, with a block for each tile and share of K."""
        grid, block = (blocking.blocks(self.gemm), 1), (blocking.threads, 1)
        return Launch(KERNEL, with_sizes(self.symbols, *arguments), grid, block, shared_bytes)

    def arrays(self, split_k: int) -> tuple[str, ...]:
        """Return the names of the main kernel's arrays."""
        return self.names if split_k == 1 else (*self.names[:-1], WORKSPACE)


def assemble(
    implicit: ImplicitGemm,
    blocking: Blocking,
    launch: Launch,
    constants: Mapping[str, int],
    *parts: str,
) -> DeviceProgram:
    """Join the preamble and `parts` into a program.

    A split K adds a workspace, and a second launch that adds up the partial sums.
    """
    gemm, split_k = implicit.gemm, blocking.split_k
    down, across = blocking.tiles(gemm)
    constants = {
        "RASTER": blocking.raster,
        "OVERHANGS_DOWN": down * blocking.rows != gemm.m,
        "OVERHANGS_ACROSS": across * blocking.columns != gemm.n,
        "SHARED_BYTES": blocking.shared_bytes,
        **constants,
    }
    source = "\n".join([_preamble(implicit, split_k, constants), *parts])
    if split_k == 1:
        return DeviceProgram(source, (launch,))
    workspace = Argument(WORKSPACE, (split_k * gemm.output.size,), gemm.sum_dtype)
    launches = (launch, _finish(implicit, WORKSPACE))
    return DeviceProgram(f"{source}\n{source_beside(__file__, 'finish.cu')}", launches, workspace)


def epilogue_program(gemm: Gemm) -> DeviceProgram:
    """Return a program that applies only the epilogue, in place, after a library's plain GEMM."""
    implicit = ImplicitGemm.of(gemm)
    untiled = {"RASTER": 1, "OVERHANGS_DOWN": False, "OVERHANGS_ACROSS": False}
    source = f"{_preamble(implicit, 1, untiled)}\n{source_beside(__file__, 'finish.cu')}"
    return DeviceProgram(source, (_finish(implicit, "c"),))


def _finish(implicit: ImplicitGemm, planes: str) -> Launch:
    """Return the launch that adds up the partial sums in `planes` and applies the epilogue."""
    run = output_run(implicit.result, implicit.gemm.n)
    blocks = steps_over(implicit.gemm.output.size, run * _FINISH_THREADS)
    arguments = with_sizes(implicit.symbols, planes, *implicit.names[2:])
    return Launch("finish", arguments, (blocks, 1), (_FINISH_THREADS, 1))


def _preamble(implicit: ImplicitGemm, split_k: int, constants: Mapping[str, int]) -> str:
    """Return the source that comes before a template: types, constants and shared headers."""
    gemm = implicit.gemm
    types = {"Item": C_TYPES[gemm.inputs[1].dtype], "Sum": C_TYPES[gemm.sum_dtype]}
    types["Out"] = "struct Scaled" if is_scaled(gemm) else C_TYPES[gemm.out_dtype]
    types["Stored"] = types["Out" if split_k == 1 else "Sum"]
    values = {
        "SPLIT_K": split_k,
        "A_TRANSPOSED": gemm.a_transposed,
        "B_TRANSPOSED": gemm.b_transposed,
        "SIDE_BY_SIDE": implicit.side_by_side,
        "IS_COLUMN_MAJOR": split_k == 1 and gemm.n != 1 and stride_of(implicit.output.axes[1]) != 1,
        "FINISH_THREADS": _FINISH_THREADS,
        **constants,
    }
    return "\n".join(
        [
            f"// {implicit.title}",
            formula_source(gemm.out_dtype),
            *(f"using {name} = {spelt};" for name, spelt in types.items()),
            sizes_source(implicit.symbols),
            extents_source({"M": gemm.m, "N": gemm.n, "K": gemm.k, "BATCH": gemm.batch}),
            *(f"constexpr unsigned {name} = {value:d};" for name, value in values.items()),
            source_beside(__file__, "matrices.cuh"),
            f"DEFINE_SHAPE(ShapeA, {'K, M' if gemm.a_transposed else 'M, K'})",
            f"DEFINE_SHAPE(ShapeB, {'N, K' if gemm.b_transposed else 'K, N'})",
            _matrix_a(implicit),
            "using MatrixB = Dense<ShapeB>;\n",
            _epilogue(implicit),
            source_beside(__file__, "gemm.cuh"),
        ]
    )


def _matrix_a(implicit: ImplicitGemm) -> str:
    stored = implicit.matrix_a or "using MatrixA = Dense<ShapeA>;"
    if implicit.gemm.dtype != "uint8":
        return stored
    return f"namespace stored {{\n{stored}\n}}\n{source_beside(__file__, 'unsigned.cuh')}"


def _epilogue(implicit: ImplicitGemm) -> str:
    text = epilogue_source(implicit.epilogue, implicit.result, implicit.gemm.n)
    if not is_scaled(implicit.gemm):
        return text
    header = template_beside(__file__, "scaled.cuh", result=C_TYPES[implicit.gemm.out_dtype])
    return f"namespace floats {{\nusing Sum = float;\n{text}}}\n{header}"
