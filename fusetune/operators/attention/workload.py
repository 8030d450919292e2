"""The attention workload: y = softmax(scale · q kᵀ + mask) v."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from fusetune.arrays import EPSILON, GPU_ALIGNMENT_BYTES, Argument, Array
from fusetune.devices.cpu import Cpu
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import Problem, install_hint
from fusetune.operators.attention import quantising, reference
from fusetune.operators.attention.keys import (
    AXES,
    BOTTOM_RIGHT,
    COMPUTE_DTYPES,
    KEYS,
    TOP_LEFT,
    UNALIGNED,
)
from fusetune.sizes import is_varying, most, symbols_of
from fusetune.workloads.cases import sum_error
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.keys import Key
from fusetune.workloads.onnx_baseline import has_onnxruntime, onnxruntime_baseline
from fusetune.workloads.workload import Case, Workload

MOST_HEAD_SIZE = 1024
_MOST_LENGTH = 2**24  # kernels may hold a position in a float32
_SIZES = ("batch", "heads", "kv_heads", "length", "kv_length", "head_size")
_NAME = re.compile(
    "attention "
    + " ".join(rf"{size}=([1-9]\d{{0,9}})" for size in _SIZES)
    + rf" (\w+)(?: causal=({TOP_LEFT}|{BOTTOM_RIGHT}))?(?: mask=([a-z,]+))?"
    + r"(?: scale=(\d+(?:\.\d+)?(?:e[-+]\d+)?))?"
    + rf"(?: compute=({'|'.join(COMPUTE_DTYPES)}))?"
)


@dataclass(frozen=True)
class Attention(Workload):
    """Scaled dot-product attention, with its scores and sums in float32.

    q and y are (batch, heads, length, head_size), and k and v are (batch, kv_heads, kv_length,
    head_size). Head h of q uses head h // group of k and v. A query that sees no key gives zeros.
    `quantising.py` defines the arithmetic for each `compute_dtype`.
    """

    op: ClassVar[str] = "attention"
    function: ClassVar[str] = "attention"
    keys: ClassVar[Mapping[str, Key]] = KEYS

    batch: int
    heads: int
    kv_heads: int
    length: int
    kv_length: int
    head_size: int
    dtype: str = "float32"
    causal: str = ""  # or the corner of the scores that the diagonal runs through
    mask: tuple[str, ...] = ()  # the axes that an additive mask has, if there is one
    scale: float | None = None  # None stands for 1 / sqrt(head_size)
    compute_dtype: str = field(default="", metadata={"added_later": True})

    @cached_property
    def name(self) -> str:
        words = [self.op, *(f"{size}={getattr(self, size)}" for size in _SIZES), self.dtype]
        options = {"causal": self.causal, "mask": ",".join(self.mask), "scale": self.scale}
        options["compute"] = self.compute_dtype
        return " ".join([*words, *(f"{key}={value}" for key, value in options.items() if value)])

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        *sizes, dtype, causal, mask, scale, compute_dtype = found.groups("")
        return cls(
            **dict(zip(_SIZES, map(int, sizes), strict=True)),
            dtype=dtype,
            causal=causal,
            mask=tuple(mask.split(",")) if mask else (),
            scale=float(scale) if scale else None,
            compute_dtype=compute_dtype,
        )

    @classmethod
    def from_spec(cls, values: Mapping[str, Any], target: Target) -> Self:
        given = dict(values)
        given["kv_heads"] = given["kv_heads"] or given["heads"]
        given["kv_length"] = given["length"] if given["kv_length"] is None else given["kv_length"]
        given["dtype"] = given["dtype"] or ("float16" if target.kind == "cuda" else "float32")
        if given["scale"] == 1 / math.sqrt(given["head_size"]):
            given["scale"] = None
        if given["compute_dtype"] in (None, "float32", given["dtype"]):
            given["compute_dtype"] = ""
        return cls(**given).normalised()

    def normalised(self) -> Self:
        """At equal lengths the alignments are the same, so give them one name for their results."""
        is_square = self.length == self.kv_length
        return replace(self, causal=TOP_LEFT) if self.causal and is_square else self

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return not (on_gpu and symbols_of((self.heads, self.kv_heads, self.head_size)))

    @property
    def deciding_size(self) -> int:
        return next(filter(is_varying, (self.length, self.kv_length)), self.batch)

    @cached_property
    def slug(self) -> str:
        heads, lengths = f"{self.heads}x{self.kv_heads}", f"{self.length}x{self.kv_length}"
        return f"b{self.batch}_h{heads}_l{lengths}_d{self.head_size}"

    @property
    def group(self) -> int:
        """The number of q's heads that share a head of k and v."""
        return self.heads // self.kv_heads

    @property
    def factor(self) -> float:
        """The scale, with its default filled in."""
        return self.scale or 1 / math.sqrt(self.head_size)

    @property
    def diagonal(self) -> int | None:
        """If it is causal, query i sees the keys up to and including i + diagonal."""
        if not self.causal:
            return None
        return self.kv_length - self.length if self.causal == BOTTOM_RIGHT else 0

    @property
    def scores_shape(self) -> Shape:
        return (self.batch, self.heads, self.length, self.kv_length)

    @property
    def mask_shape(self) -> Shape:
        pairs = zip(AXES, self.scores_shape, strict=True)
        return tuple(size if axis in self.mask else 1 for axis, size in pairs)

    @property
    def visible_pairs(self) -> int:
        """The pairs of a query and a key, in one head, that `causal` doesn't hide."""
        if self.diagonal is None:
            return self.length * self.kv_length

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        last = self.length + self.diagonal  # the keys that the last query would see
        return triangle(last) - triangle(self.diagonal) - triangle(last - self.kv_length)

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.visible_pairs * self.head_size

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        kv_shape = (self.batch, self.kv_heads, self.kv_length, self.head_size)
        shapes = {"q": self.output.shape, "k": kv_shape, "v": kv_shape}
        if self.mask:
            shapes["mask"] = self.mask_shape
        return tuple(Argument(name, shape, self.dtype) for name, shape in shapes.items())

    @property
    def output(self) -> Argument:
        return Argument("y", (self.batch, self.heads, self.length, self.head_size), self.dtype)

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        return (self.output,)

    def problems(self, target: Target | None = None) -> list[Problem]:
        limits = {"length": _MOST_LENGTH, "kv_length": _MOST_LENGTH, "head_size": MOST_HEAD_SIZE}
        found = [
            Problem(key, f"{key} is {size}, and can be at most {limit}.")
            for key, limit in limits.items()
            if (size := most(getattr(self, key))) > limit
        ]
        if self.heads % self.kv_heads:
            message = f"kv_heads is {self.kv_heads}, which must divide heads, {self.heads}."
            found.append(Problem("kv_heads", message))
        if self.causal == UNALIGNED:
            message = (
                f"causal needs an alignment, since length is {self.length} and kv_length is "
                f"{self.kv_length}. Use {BOTTOM_RIGHT} if the last query sees every key, as in "
                f"decoding, or {TOP_LEFT} if the first query sees only the first key."
            )
            found.append(Problem("causal", message))
        if self.compute_dtype and target and target.kind != "cpu":
            message = "compute_dtype is for the CPU. Use dtype, or target: cpu."
            found.append(Problem("compute_dtype", message))
        elif self.compute_dtype and self.dtype != "float32":
            message = "compute_dtype is for float32 arrays. Use dtype: float32."
            found.append(Problem("compute_dtype", message))
        return found

    def case(self, seed: int) -> Case:
        inputs = reference.random_inputs(self, seed)
        return inputs, [reference.compute(self, inputs)]

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        """The values are at most 1, so a relative error in the weights is an absolute one in y."""
        on_gpu, epsilon = target.kind == "cuda", EPSILON[self.dtype]
        scores = reference.SCORE_SPREAD * sum_error(self.head_size, on_gpu)
        weights = epsilon / 2  # dot instructions take them in the inputs' type
        weights += quantising.TIE_ERROR[self.compute_dtype]
        if self.mask and self.dtype == "float16":
            weights += 2.0**-8  # the rounding of a float32 score beside float16's least number
        return scores + weights + sum_error(self.kv_length, on_gpu), epsilon

    @property
    def checking_bytes(self) -> int:
        return super().checking_bytes + reference.WORKING_BYTES

    @property
    def tuned_as(self) -> Attention:
        return self

    @property
    def _is_float32(self) -> bool:
        return self.dtype == "float32" and not self.compute_dtype

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        on_cpu = isinstance(target, CpuTarget) and isinstance(device, Cpu)
        if not (on_cpu and self._is_float32 and has_onnxruntime()):
            return None
        from fusetune.operators.attention.onnx_models import onnx_models

        assert isinstance(target, CpuTarget)
        inputs, found = {each.name: buffers[each.name] for each in self.inputs}, []
        for _, model in onnx_models(self):
            with contextlib.suppress(Exception):  # onnxruntime's errors have no other base class
                way = onnxruntime_baseline(model, target.threads, inputs, [buffers["y"]])
                way.calls[0]()  # an operator may refuse some sizes only now
                found.append(way)
        return Baseline(found[0].description, *(way.calls[0] for way in found)) if found else None

    def why_no_baseline(self, target: Target, is_remote: bool) -> str:
        if target.kind != "cpu" or not self._is_float32:
            return "none: it is onnxruntime, for float32 on a CPU"
        if is_remote:
            return "none: it takes `tune serve`, with onnxruntime on its machine"
        if has_onnxruntime():
            return "none: onnxruntime would store the scores, which are too many"
        return f"onnxruntime was not found. {install_hint('onnx')}"

    def alignment_bytes(self, target: Target) -> int:
        return GPU_ALIGNMENT_BYTES if target.kind == "cuda" else 1

    def is_packed_as_source(self, target: Target) -> bool:
        return target.kind == "cuda"
