"""The GEMM workload: c = epilogue(a @ b)."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from fusetune.arrays import GPU_ALIGNMENT_BYTES, Argument, Array
from fusetune.devices.cpu import Cpu
from fusetune.devices.cuda.device import Gpu
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, CudaTarget, Target
from fusetune.errors import Problem, install_hint
from fusetune.operators.gemm import reference
from fusetune.workloads import epilogues
from fusetune.workloads.keys import (
    Count,
    Key,
    Read,
    Sizes,
    Switch,
    one_of,
    one_or_more_of,
)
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
_SCALES = (1e-12, 1e12)
_LARGEST_FLOAT16_SCALE = 4096  # beyond it, the results of a check overflow
_GEMM_NAME = re.compile(
    r"gemm m=(\d{1,10}) n=(\d{1,10}) k=(\d{1,10})(?: batch=(\d{1,10}))? (\w+)->(\w+)"
    r"( a_transposed)?( b_transposed)?( b_constant)?"
    r"(?: ([a-z_+]+)(?:(?<=scale)\((-?\d+(?:\.\d+)?(?:e-\d+)?)\)(\+[a-z_+]+)?)?)?"
)


def parse_epilogue(value: object) -> tuple[str, ...]:
    """Parse an epilogue's steps from a list, or from text such as "bias+relu"."""
    return epilogues.parse_steps(EPILOGUES, value)


def parse_scale(value: Any) -> float:
    least, most = _SCALES
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and least <= abs(float(value)) <= most:
            return float(value)
    raise ValueError(f"can't be {value!r}. Give a number of either sign, from 1e-12 to 1e12.")


_Dtypes = Annotated[tuple[str, ...], one_or_more_of(*OUT_DTYPES)]
_OutDtype = Annotated[str, one_of("float32", "float16", "bfloat16", "int32")]
_Epilogue = Annotated[tuple[str, ...], epilogues.steps_of(*EPILOGUES)]
_Scale = Annotated[float, Read(parse_scale, type="number")]


@dataclass(frozen=True)
class Gemm(Workload):
    """The workload c = epilogue(a @ b), summed in float32 (int32 for int8)."""

    op: ClassVar[str] = "gemm"
    function: ClassVar[str] = "gemm"
    keys: ClassVar[Mapping[str, Key]] = {
        "m": Key(Sizes, "The rows of a and c. Lists tune every combination.", each=True),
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

    @cached_property
    def name(self) -> str:
        words = [f"gemm m={self.m} n={self.n} k={self.k}"]
        if self.batch > 1:
            words.append(f"batch={self.batch}")
        words.append(f"{self.dtype}->{self.out_dtype}")
        words += [
            key for key in ("a_transposed", "b_transposed", "b_constant") if getattr(self, key)
        ]
        if self.epilogue:
            words.append("+".join(self.epilogue).replace("scale", f"scale({self.scale!r})"))
        return " ".join(words)

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        if not (found := _GEMM_NAME.fullmatch(name)):
            return None
        m, n, k, batch, dtype, out_dtype, *switches, early, scale, late = found.groups()
        a_transposed, b_transposed, b_constant = map(bool, switches)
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
        )

    @cached_property
    def slug(self) -> str:
        return f"m{self.m}_n{self.n}_k{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else "float32"

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        a_shape = (self.k, self.m) if self.a_transposed else (self.m, self.k)
        b_shape = (self.n, self.k) if self.b_transposed else (self.k, self.n)
        a = Argument("a", self._batched(a_shape), self.dtype)
        b = Argument("b", self._batched(b_shape), self.dtype)
        bias = Argument("bias", (self.n,), self.out_dtype)
        like_c = (replace(self.output, name=name) for name in ("residual", "gate"))
        return (a, b, *(each for each in (bias, *like_c) if each.name in self.epilogue))

    @property
    def output(self) -> Argument:
        return Argument("c", self._batched((self.m, self.n)), self.out_dtype)

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        return (self.output,)

    @classmethod
    def from_spec(cls, values: Mapping[str, Any], target: Target) -> Self:
        dtype = values["dtype"] or ("float16" if target.kind == "cuda" else "float32")
        out_dtype = values["out_dtype"] or OUT_DTYPES[dtype][0]
        given = {**values, "dtype": dtype, "out_dtype": out_dtype, "scale": values["scale"] or 1.0}
        if values["scale"] == 1:
            given["epilogue"] = tuple(step for step in values["epilogue"] if step != "scale")
        return cls(**given)

    def problems(self, target: Target | None = None) -> list[Problem]:
        found = []
        allowed = OUT_DTYPES[self.dtype]
        if self.out_dtype not in allowed:
            message = f"{self.dtype} inputs can't give {self.out_dtype}. "
            found.append(Problem("out_dtype", message + f"Use {' or '.join(allowed)}."))
        if self.dtype == "int8" and (
            others := [s for s in self.epilogue if s not in INTEGER_EPILOGUES]
        ):
            message = f"int8 takes only bias, residual and relu. Remove {' and '.join(others)}, "
            found.append(Problem("epilogue", message + "or use a float dtype."))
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
        return reference.tolerance(self, tensor_cores=on_gpu, rounds_early=on_gpu and is_baseline)

    @property
    def checking_bytes(self) -> int:
        copied = self.inputs[:2] if self.a_transposed else self.inputs[1:2]  # by the CPU's kernels
        return super().checking_bytes + 4 * sum(each.size for each in copied)

    @property
    def tuned_as(self) -> Gemm:
        return self

    @property
    def has_constant_b(self) -> bool:
        return self.b_constant

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        from fusetune.operators.gemm.cublas_baseline import cublas_baseline
        from fusetune.operators.gemm.numpy_baseline import numpy_baseline

        if isinstance(target, CudaTarget):
            return (
                cublas_baseline(self, target, device, buffers) if isinstance(device, Gpu) else None
            )
        if isinstance(target, CpuTarget) and isinstance(device, Cpu):
            return numpy_baseline(self, target.threads, buffers)
        return None

    def why_no_baseline(self, target: Target, is_remote: bool) -> str:
        if target.kind == "opencl":
            return ""
        if not is_remote:
            return f"cuBLASLt was not found. {install_hint('cublas')}"
        if target.kind == "cuda":
            return "none: it takes `tune serve`, with cuBLASLt on its machine"
        return "none: it takes `tune serve`"

    def alignment_bytes(self, target: Target) -> int:
        return GPU_ALIGNMENT_BYTES if target.kind == "cuda" else 1

    def is_packed_as_source(self, target: Target) -> bool:
        return target.kind == "cuda"

    def _batched(self, shape: tuple[int, int]) -> tuple[int, ...]:
        return shape if self.batch == 1 else (self.batch, *shape)
