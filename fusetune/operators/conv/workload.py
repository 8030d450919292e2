"""The convolution workload: y = epilogue(conv(x, w))."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from fusetune.arrays import EPSILON, GPU_ALIGNMENT_BYTES, Argument, Array
from fusetune.devices.cpu import Cpu
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import Problem, install_hint
from fusetune.operators.conv import reference
from fusetune.operators.conv.keys import COLUMN_SCALE, DEPTHWISE, KEYS, SAME
from fusetune.operators.gemm.quantising import LONGEST_SUM
from fusetune.sizes import least, most, symbols_of
from fusetune.workloads.cases import sum_error, typical
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.nodes import BYTES
from fusetune.workloads.keys import Key
from fusetune.workloads.onnx_baseline import has_onnxruntime, onnxruntime_baseline
from fusetune.workloads.workload import Case, Workload

_MOST_PADDING = 16384
_LIST = r"\d{1,10}(?:[x,]\d{1,10}){0,5}"
_NAME = re.compile(
    rf"conv2d batch=(\d{{1,10}}) size=({_LIST}) in=(\d{{1,10}}) out=(\d{{1,10}}) kernel=({_LIST})"
    rf"(?: stride=({_LIST}))?(?: padding=({_LIST}))?(?: dilation=({_LIST}))?"
    r"(?: groups=(\d{1,10}))? (\w+)(?:->(\w+))? (nhwc|nchw)(?: ([\w+]+))?"
)


@dataclass(frozen=True)
class Conv(Workload):
    """A convolution over one to three axes, summed in float32. A spec gives those over two.

    With the layout nhwc, x is (batch, *size, in_channels), w is (out_channels, *kernel,
    in_channels / groups) and y is (batch, *out_size, out_channels). With nchw, the last axis of
    each comes second. `padding` lists the zeros before each axis, then those after each.

    An 8-bit x has int8 weights, and exact sums that the epilogue takes as float32. y has the type
    `out_dtype`, or x's if that is empty. An 8-bit y is rounded to even and saturated.
    """

    op: ClassVar[str] = "conv2d"
    function: ClassVar[str] = "conv2d"
    keys: ClassVar[Mapping[str, Key]] = KEYS

    batch: int
    size: Shape
    in_channels: int
    out_channels: int
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    dtype: str = "float32"
    layout: str = "nhwc"
    epilogue: tuple[str, ...] = ()
    out_dtype: str = field(default="", metadata={"added_later": True})

    @cached_property
    def name(self) -> str:
        words = [
            f"conv2d batch={self.batch} size={_by(self.size)}",
            f"in={self.in_channels} out={self.out_channels} kernel={_by(self.kernel)}",
        ]
        if max(self.stride) > 1:
            words.append(f"stride={_by(self.stride)}")
        if set(self.padding) != {0}:
            words.append(f"padding={','.join(map(str, self.padding))}")
        if max(self.dilation) > 1:
            words.append(f"dilation={_by(self.dilation)}")
        if self.groups > 1:
            words.append(f"groups={self.groups}")
        types = f"{self.dtype}->{self.out_dtype}" if self.out_dtype else self.dtype
        return " ".join([*words, types, self.layout, "+".join(self.epilogue)]).strip()

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        *numbers, dtype, out_dtype, layout, epilogue = found.groups()
        (batch,), size, (inputs,), (outputs,), kernel, stride, padding, dilation, groups = (
            tuple(map(int, re.findall(r"\d+", each or ""))) for each in numbers
        )
        ones, steps = (1,) * len(size), tuple(epilogue.split("+")) if epilogue else ()
        window = kernel, stride or ones, padding or (0, 0) * len(size), dilation or ones
        sizes, out_dtype = (batch, size, inputs, outputs, *window), out_dtype or ""
        return cls(*sizes, math.prod(groups), dtype, layout, steps, out_dtype)

    @classmethod
    def from_spec(cls, values: Mapping[str, Any], target: Target) -> Self:
        given = dict(values)
        height, width = given.pop("height"), given.pop("width")
        given["size"] = (height, width or height)
        given["dtype"] = given["dtype"] or ("float16" if target.kind == "cuda" else "float32")
        out_dtype = given["out_dtype"] or ("float32" if given["dtype"] in BYTES else "")
        given["out_dtype"] = "" if out_dtype == given["dtype"] else out_dtype
        if given["groups"] == DEPTHWISE:
            given["groups"] = given["in_channels"]
        if given["padding"] == SAME:  # as ONNX's SAME_UPPER
            axes = zip(
                *(given[key] for key in ("size", "kernel", "stride", "dilation")), strict=True
            )
            totals = [_not_negative((k - 1) * d - (n - 1) % s) for n, k, s, d in axes]
            given["padding"] = (*(n // 2 for n in totals), *(n - n // 2 for n in totals))
        return cls(**given)

    def to_spec(self) -> dict[str, Any] | None:
        values, is_usual = super().to_spec(), not (self.is_integer or self.out_dtype)
        return values and values | {"out_dtype": None if is_usual else self.output.dtype}

    @cached_property
    def slug(self) -> str:
        channels = f"in{self.in_channels}_out{self.out_channels}"
        return f"n{self.batch}_{_by(self.size)}_{channels}_k{_by(self.kernel)}"

    @property
    def rank(self) -> int:
        return len(self.size)

    @cached_property
    def padded_size(self) -> Shape:
        return tuple(n + sum(self.padding[axis :: self.rank]) for axis, n in enumerate(self.size))

    @cached_property
    def reach(self) -> Shape:
        """The extent of a window along each axis, with its dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def out_size(self) -> Shape:
        axes = zip(self.padded_size, self.reach, self.stride, strict=True)
        return tuple(
            _not_negative((padded - reach) // stride + 1) for padded, reach, stride in axes
        )

    @property
    def pixels(self) -> int:
        """The positions of y, over the whole batch. They are the rows of the implicit GEMM."""
        return self.batch * math.prod(self.out_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def depth(self) -> int:
        """The length of each sum."""
        return self.taps * self.group_inputs

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    @property
    def suits_winograd(self) -> bool:
        is_3x3 = self.kernel == (3, 3) and self.stride == self.dilation == (1, 1)
        return is_3x3 and self.groups == 1

    @property
    def is_integer(self) -> bool:
        return self.dtype in BYTES

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.out_channels * self.depth

    @cached_property
    def inputs(self) -> tuple[Argument, ...]:
        y, w_dtype = self.output, "int8" if self.is_integer else self.dtype
        x = Argument("x", self._shape(self.batch, self.size, self.in_channels), self.dtype)
        w = Argument("w", self._shape(self.out_channels, self.kernel, self.group_inputs), w_dtype)
        dtype = "float32" if y.dtype in BYTES else y.dtype
        operands = (
            Argument(COLUMN_SCALE, (self.out_channels,), "float32"),
            Argument("bias", (self.out_channels,), dtype),
            Argument("residual", y.shape, dtype),
        )
        return (x, w, *(each for each in operands if each.name in self.epilogue))

    @property
    def output(self) -> Argument:
        shape = self._shape(self.batch, self.out_size, self.out_channels)
        return Argument("y", shape, self.out_dtype or self.dtype)

    @cached_property
    def outputs(self) -> tuple[Argument, ...]:
        return (self.output,)

    def _shape(self, count: int, size: Shape, channels: int) -> Shape:
        return (count, *size, channels) if self.layout == "nhwc" else (count, channels, *size)

    def problems(self, target: Target | None = None) -> list[Problem]:
        found = [
            Problem("groups", f"groups is {self.groups}, which must divide {key}, {count}.")
            for key, count in (
                ("in_channels", self.in_channels),
                ("out_channels", self.out_channels),
            )
            if count % self.groups
        ]
        if max(self.padding) > _MOST_PADDING:
            message = (
                f"the padding comes to {max(self.padding)}, and can be at most {_MOST_PADDING}."
            )
            found.append(Problem("padding", message))
        if min(map(least, self.out_size)) < 1:
            smallest = _by([*map(least, self.padded_size)])
            message = (
                f"the kernel spans {_by(self.reach)}, and x with its padding is only "
                f"{smallest}. Make the kernel or its dilation smaller, or add padding."
            )
            found.append(Problem("kernel", message))
        return found + self._type_problems(target)

    def _type_problems(self, target: Target | None) -> list[Problem]:
        found = []
        if self.dtype == "uint8" and target and target.kind != "cpu":
            found.append(Problem("dtype", "uint8 is for the CPU. Use int8, or target: cpu."))
        if self.is_integer and self.depth > LONGEST_SUM:
            message = f"a sum of over {LONGEST_SUM} 8-bit products may overflow. "
            found.append(Problem("in_channels", message + "Use fewer channels or taps."))
        if not self.is_integer and COLUMN_SCALE in self.epilogue:
            message = f"{COLUMN_SCALE} is for 8-bit inputs. Multiply w by it."
            found.append(Problem("epilogue", message))
        if not self.is_integer and self.out_dtype not in ("", "float32"):
            allowed = " or ".join(dict.fromkeys((self.dtype, "float32")))
            message = f"{self.dtype} inputs can't give {self.out_dtype}. Use {allowed}."
            found.append(Problem("out_dtype", message))
        if self.is_integer and self.out_dtype == "float16" and COLUMN_SCALE not in self.epilogue:
            message = f"sums of 8-bit products overflow float16. Add {COLUMN_SCALE} to epilogue."
            found.append(Problem("out_dtype", message))
        return found

    def case(self, seed: int) -> Case:
        inputs = reference.random_inputs(self, seed)
        return inputs, [reference.compute(self, inputs)]

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        if not self.is_integer:
            return sum_error(self.depth, tensor_cores=target.kind == "cuda"), EPSILON[output.dtype]
        error = 4 * sum_error(self.depth, tensor_cores=False) * typical(expected)
        if output.dtype in BYTES:  # which is expected before it is rounded
            return 0.5 + max(error, 1e-3), 0
        return error + 2.0**-24, 4 * EPSILON[output.dtype]

    @property
    def checking_bytes(self) -> int:
        padded = self.batch * math.prod(self.padded_size) * self.in_channels
        return super().checking_bytes + 12 * padded + 16 * (self.inputs[1].size + self.output.size)

    @property
    def tuned_as(self) -> Conv:
        return self

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        """Its batch may vary, and on the CPU its size too, as long as no image is empty."""
        fixed = replace(self, batch=1, size=self.size if on_gpu else ())
        has_pixels = min(map(least, (*self.size, *self.out_size))) > 0
        return has_pixels and not symbols_of(fixed)

    @property
    def deciding_size(self) -> int:
        return self.pixels

    @property
    def has_constant_b(self) -> bool:
        return True

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        on_cpu = isinstance(target, CpuTarget) and isinstance(device, Cpu)
        if not (on_cpu and self.dtype == "float32" and has_onnxruntime()):
            return None
        from fusetune.devices.cpu import as_array
        from fusetune.operators.conv.onnx_model import onnx_model

        assert isinstance(target, CpuTarget)
        weights = {name: as_array(buffers[name]) for name in ("w", "bias") if name in buffers}
        inputs = {name: buffers[name] for name in ("x", "residual") if name in buffers}
        model = onnx_model(self, weights).SerializeToString()
        return onnxruntime_baseline(model, target.threads, inputs, [buffers["y"]])

    def why_no_baseline(self, target: Target, is_remote: bool) -> str:
        if target.kind != "cpu" or self.dtype != "float32":
            return "none: it is onnxruntime, for float32 on a CPU"
        if is_remote:
            return "none: it takes `tune serve`, with onnxruntime on its machine"
        return f"onnxruntime was not found. {install_hint('onnx')}"

    def alignment_bytes(self, target: Target) -> int:
        return GPU_ALIGNMENT_BYTES if target.kind == "cuda" else 1

    def is_packed_as_source(self, target: Target) -> bool:
        return target.kind == "cuda"


def _not_negative(size: int) -> int:
    """Raise a fixed size to zero. One that varies is left for `problems` to judge."""
    return size if most(size) > 0 else 0


def _by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
