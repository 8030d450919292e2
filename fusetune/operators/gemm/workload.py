"""The GEMM workload: c = epilogue(a @ b)."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from fusetune.arrays import GPU_ALIGNMENT_BYTES, Argument, Array, ceil_div
from fusetune.devices.cpu import Cpu
from fusetune.devices.cuda.device import Gpu
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, CudaTarget, Target
from fusetune.errors import Problem, install_hint
from fusetune.operators.gemm import quantising, reference
from fusetune.sizes import is_varying
from fusetune.workloads import epilogues
from fusetune.workloads.graph.nodes import BYTES
from fusetune.workloads.keys import (
    Count,
    Key,
    Read,
    Sizes,
    Switch,
    one_of,
    one_or_more_of,
)
from fusetune.workloads.model import IndexLimit
from fusetune.workloads.workload import Case, Workload

# For each input type, the output types that it can have. The first is the default.
OUT_DTYPES = {
    "float32": ("float32",),
    "float16": ("float32", "float16"),
    "bfloat16": ("float32", "bfloat16"),
    "int8": ("int32",),
}
EPILOGUES = ("bias", "relu", "residual", "gate", "scale", "gelu", "gelu_tanh", "silu")
INTEGER_EPILOGUES = EPILOGUES[:3]
_EVERY_STEP = (*EPILOGUES, *quantising.SCALE_STEPS)
_SCALES = (1e-12, 1e12)
_LARGEST_FLOAT16_SCALE = 4096  # beyond it, the results of a check overflow
_GEMM_NAME = re.compile(
    r"gemm m=(\d{1,10}) n=(\d{1,10}) k=(\d{1,10})(?: batch=(\d{1,10}))? (\w+)->(\w+)"
    r"( a_transposed)?( b_transposed)?( b_constant)?"
    r"(?: b=(\w+))?(?: compute=(\w+))?(?: group=(\d{1,10}))?( b_zero_points)?"
    r"(?: ([a-z_+]+)(?:(?<=scale)\((-?\d+(?:\.\d+)?(?:e-\d+)?)\)(\+[a-z_+]+)?)?)?"
)


def parse_epilogue(value: object) -> tuple[str, ...]:
    """Parse an epilogue's steps from a list, or from text such as "bias+relu"."""
    return epilogues.parse_steps(_EVERY_STEP, value)


def parse_scale(value: Any) -> float:
    least, most = _SCALES
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and least <= abs(float(value)) <= most:
            return float(value)
    raise ValueError(f"can't be {value!r}. Give a number of either sign, from 1e-12 to 1e12.")


_Dtypes = Annotated[tuple[str, ...], one_or_more_of(*OUT_DTYPES, "uint8", int4="b_dtype")]
_OutDtype = Annotated[str, one_of("float32", "float16", "bfloat16", "int32", *BYTES)]
_BDtype = Annotated[str, one_of(*quantising.WEIGHT_RANGES, "bfloat16")]
_ComputeDtype = Annotated[str, one_of("float32", "bfloat16", "int8")]
_Epilogue = Annotated[tuple[str, ...], epilogues.steps_of(*_EVERY_STEP)]
_Scale = Annotated[float, Read(parse_scale, type="number")]


@dataclass(frozen=True)
class Gemm(Workload):
    """The workload c = epilogue(a @ b), summed in float32 (int32 for 8-bit integers).

    `quantising.py` defines the narrow forms, which the last four fields choose.
    """

    op: ClassVar[str] = "gemm"
    function: ClassVar[str] = "gemm"
    keys: ClassVar[Mapping[str, Key]] = {
        "m": Key(
            Sizes, "The rows of a and c. Lists tune every combination.", each=True, may_vary=True
        ),
        "n": Key(Sizes, "The columns of b and c.", each=True),
        "k": Key(Sizes, "The length of each sum.", each=True),
        "batch": Key(Count, "Above 1, a, b and c each gain this leading dimension.", 1),
        "dtype": Key(
            _Dtypes | None, "float16 on CUDA, else float32. A list tunes each.", None, each=True
        ),
        "out_dtype": Key(_OutDtype | None, "The type of c.", None),
        "a_transposed": Key(Switch, "a is k × m.", False),
        "b_transposed": Key(Switch, "b is n × k.", False),
        "b_constant": Key(Switch, "b is a weight, so it may be packed once.", False),
        "epilogue": Key(_Epilogue, "Steps that are applied to c, in order.", ()),
        "scale": Key(_Scale | None, "The number that the step scale multiplies by.", None),
        "b_dtype": Key(_BDtype | None, "The type of narrow weights, beside a float32 a.", None),
        "compute_dtype": Key(_ComputeDtype | None, "The type that a is rounded to.", None),
        "group_size": Key(Count | None, "The rows of b that share a row of b_scale.", None),
        "b_zero_points": Key(Switch, "Each group of b also has a zero point, in b_zero.", False),
    }

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "float32"
    out_dtype: str = "float32"
    b_transposed: bool = False
    b_constant: bool = False
    epilogue: tuple[str, ...] = ()
    a_transposed: bool = field(default=False, metadata={"added_later": True})
    scale: float = field(default=1.0, metadata={"added_later": True})
    b_dtype: str = field(default="", metadata={"added_later": True})
    compute_dtype: str = field(default="", metadata={"added_later": True})
    group_size: int = field(default=0, metadata={"added_later": True})
    b_zero_points: bool = field(default=False, metadata={"added_later": True})

    @cached_property
    def name(self) -> str:
        words = [f"gemm m={self.m} n={self.n} k={self.k}"]
        if self.batch != 1:
            words.append(f"batch={self.batch}")
        words.append(f"{self.dtype}->{self.out_dtype}")
        words += [
            key for key in ("a_transposed", "b_transposed", "b_constant") if getattr(self, key)
        ]
        narrow = {"b": self.b_dtype, "compute": self.compute_dtype, "group": self.group_size}
        words += [f"{key}={value}" for key, value in narrow.items() if value]
        if self.b_zero_points:
            words.append("b_zero_points")
        if steps := [f"scale({self.scale!r})" if s == "scale" else s for s in self.epilogue]:
            words.append("+".join(steps))
        return " ".join(words)

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        if not (found := _GEMM_NAME.fullmatch(name)):
            return None
        m, n, k, batch, dtype, out_dtype, *middle, early, scale, late = found.groups()
        a_transposed, b_transposed, b_constant = map(bool, middle[:3])
        b_dtype, compute_dtype, group_size, b_zero_points = middle[3:]
        steps = tuple((early + (late or "")).split("+")) if early else ()
        sizes = int(m), int(n), int(k), int(batch or 1)
        return cls(
            *sizes,
            dtype,
            out_dtype,
            b_transposed,
            b_constant,
            steps,
            a_transposed,
            float(scale or 1),
            b_dtype or "",
            compute_dtype or "",
            int(group_size or 0),
            bool(b_zero_points),
        )

    @cached_property
    def slug(self) -> str:
        return f"m{self.m}_n{self.n}_k{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.dtype in BYTES else "float32"

    @property
    def epilogue_dtype(self) -> str:
        """The type that the epilogue computes in."""
        return "int32" if self.out_dtype == "int32" else "float32"

    @property
    def is_plain(self) -> bool:
        """Whether a and b have one type, and the epilogue has the type of the sums."""
        own = self.out_dtype in OUT_DTYPES.get(self.dtype, ())
        return own and not (self.b_dtype or self.compute_dtype)

    @property
    def widens_b(self) -> bool:
        """Whether b is held as bfloat16, and is multiplied as the float32 of the same value."""
        return self.b_dtype == "bfloat16"

    @cached_property
    def group_inputs(self) -> tuple[Argument, ...]:
        """The scales of b's groups, and any zero points."""
        names = ("b_scale", "b_zero")[: bool(self.group_size) + self.b_zero_points]
        groups = ceil_div(self.k, self.group_size or 1)
        return tuple(Argument(name, (groups, self.n), "float32") for name in names)

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        a_shape = (self.k, self.m) if self.a_transposed else (self.m, self.k)
        b_shape = (self.n, self.k) if self.b_transposed else (self.k, self.n)
        a = Argument("a", self._batched(a_shape), self.dtype)
        b_dtype = "int8" if self.b_dtype or self.dtype in BYTES else self.dtype
        b = Argument("b", self._batched(b_shape), "bfloat16" if self.widens_b else b_dtype)
        shapes = {
            "row_scale": self._batched((self.m, 1)),
            **dict.fromkeys(("column_scale", "bias"), (self.n,)),
            **dict.fromkeys(("residual", "gate"), self.output.shape),
        }
        dtype = "float32" if self.out_dtype in BYTES else self.out_dtype
        operands = (
            Argument(name, shape, "float32" if name in quantising.SCALE_STEPS else dtype)
            for name, shape in shapes.items()
            if name in self.epilogue
        )
        return (a, b, *self.group_inputs, *operands)

    @property
    def output(self) -> Argument:
        return Argument("c", self._batched((self.m, self.n)), self.out_dtype)

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        return (self.output,)

    @classmethod
    def from_spec(cls, values: Mapping[str, Any], target: Target) -> Self:
        dtype = values["dtype"] or ("float16" if target.kind == "cuda" else "float32")
        scaled = set(values["epilogue"]) & set(quantising.SCALE_STEPS)
        out_dtype = values["out_dtype"] or ("int32" if dtype in BYTES and not scaled else "float32")
        given = {**values, "dtype": dtype, "out_dtype": out_dtype, "scale": values["scale"] or 1.0}
        given |= quantising.with_defaults(given)
        if values["scale"] == 1:
            given["epilogue"] = tuple(step for step in values["epilogue"] if step != "scale")
        return cls(**given)

    def to_spec(self) -> dict[str, Any] | None:
        unset = (
            key for key in ("b_dtype", "compute_dtype", "group_size") if not getattr(self, key)
        )
        values = super().to_spec()
        return values and values | dict.fromkeys(unset)

    def problems(self, target: Target | None = None) -> list[Problem]:
        found = quantising.problems(self, target)
        allowed = quantising.OUT_DTYPES if self.dtype in BYTES else OUT_DTYPES[self.dtype]
        if self.out_dtype not in allowed:
            message = f"{self.dtype} inputs can't give {self.out_dtype}. "
            found.append(Problem("out_dtype", message + f"Use {' or '.join(allowed)}."))
        if (
            self.dtype in BYTES
            and self.out_dtype == "int32"
            and (others := [s for s in self.epilogue if s not in INTEGER_EPILOGUES])
        ):
            message = f"{self.dtype} takes only bias, residual and relu as it gives int32. "
            message += f"Remove {' and '.join(others)}, or use out_dtype: float32."
            found.append(Problem("epilogue", message))
        elif "scale" in self.epilogue and self.scale == 1:
            message = "the step scale needs a number. Add the key, as in scale: 0.125."
            found.append(Problem("epilogue", message))
        elif "scale" not in self.epilogue and self.scale != 1:
            message = (
                "scale is given, but no step uses it. Add scale to epilogue, where it applies."
            )
            found.append(Problem("scale", message))
        elif self.out_dtype == "float16" and abs(self.scale) > _LARGEST_FLOAT16_SCALE:
            message = f"a scale beyond {_LARGEST_FLOAT16_SCALE} overflows float16. "
            found.append(Problem("scale", message + "Use out_dtype: float32."))
        return found

    def case(self, seed: int) -> Case:
        inputs = reference.random_inputs(self, seed)
        return inputs, [reference.compute(self, inputs, "float64")]

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        on_gpu = target.kind == "cuda"
        if not (self.is_plain or self.widens_b) and self.out_dtype != "int32":
            return quantising.tolerance(self, expected)
        return reference.tolerance(self, tensor_cores=on_gpu, rounds_early=on_gpu and is_baseline)

    @property
    def checking_bytes(self) -> int:
        copied = self.inputs[:2] if self.a_transposed else self.inputs[1:2]  # by the CPU's kernels
        return super().checking_bytes + (4 if self.is_plain else 12) * sum(
            each.size for each in copied
        )

    @property
    def tuned_as(self) -> Gemm:
        return self

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        """m and the batch may vary. So may n and k on a GPU, or if it is plain with no weight."""
        if on_gpu:
            return True
        if self.b_constant:
            return not any(map(is_varying, (self.n, self.k, self.batch)))
        return self.is_plain or not any(map(is_varying, (self.n, self.k)))

    @property
    def deciding_size(self) -> int:
        """The number of rows, or if B's sizes vary too, that of the multiplications."""
        rows = self.batch * self.m
        return rows * self.n * self.k if is_varying(self.n * self.k) else rows

    @property
    def has_constant_b(self) -> bool:
        return self.b_constant

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        from fusetune.operators.gemm.cublas_baseline import cublas_baseline
        from fusetune.operators.gemm.numpy_baseline import numpy_baseline

        if isinstance(target, CudaTarget) and self.is_plain:
            return (
                cublas_baseline(self, target, device, buffers) if isinstance(device, Gpu) else None
            )
        if isinstance(target, CpuTarget) and isinstance(device, Cpu):
            return numpy_baseline(self, target.threads, buffers)
        return None

    def why_no_baseline(self, target: Target, is_remote: bool) -> str:
        if target.kind == "opencl":
            return ""
        if target.kind == "cuda" and not self.is_plain:
            return "none: cuBLASLt has no such GEMM"
        if not is_remote:
            return f"cuBLASLt was not found. {install_hint('cublas')}"
        if target.kind == "cuda":
            return "none: it takes `tune serve`, with cuBLASLt on its machine"
        return "none: it takes `tune serve`"

    def exported_limits(self) -> tuple[IndexLimit, ...]:
        return (
            (IndexLimit("b", *quantising.WEIGHT_RANGES["int4"]),) if self.b_dtype == "int4" else ()
        )

    def alignment_bytes(self, target: Target) -> int:
        return GPU_ALIGNMENT_BYTES if target.kind == "cuda" else 1

    def is_packed_as_source(self, target: Target) -> bool:
        return target.kind == "cuda"

    def _batched(self, shape: tuple[int, int]) -> tuple[int, ...]:
        return shape if self.batch == 1 else (self.batch, *shape)
