"""Describe a convolution's input to a CUDA template."""

from __future__ import annotations

from fusetune.devices.cuda.source import source_beside
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.sizes import most
from fusetune.workloads.graph.layout import stride_of

_AXES = ("Depth", "Height", "Width")
_LARGEST_NARROW_INDEX = 2**31 - 1


def axes_source(fused: FusedConv) -> str:
    """Return C++ that defines x's three spatial axes, its other strides and the type `Index`."""
    conv = fused.conv
    image_step, *steps, channel_step = map(stride_of, fused.x.axes)
    is_large = max(most(fused.x.span), *conv.padded_size, *conv.stride) > _LARGEST_NARROW_INDEX
    before = conv.padding[: conv.rank]
    own = zip(
        conv.size,
        conv.out_size,
        conv.kernel,
        conv.stride,
        before,
        conv.dilation,
        steps,
        strict=True,
    )
    axes = [*[(1, 1, 1, 1, 0, 1, 0)] * (len(_AXES) - conv.rank), *own]
    return "\n".join(
        [
            f"using Index = {'Size' if is_large else 'unsigned'};",
            source_beside(__file__, "axes.cuh"),
            *(
                f"using {name} = Axis<{', '.join(map(str, axis))}>;"
                for name, axis in zip(_AXES, axes, strict=True)
            ),
            f"constexpr Index IMAGE_STEP = {image_step}, CHANNEL_STEP = {channel_step};\n",
        ]
    )


def size_problems(conv: Conv, target: CudaTarget) -> list[Problem]:
    """Return a problem if there are too many pixels or terms to number in 32 bits."""
    if max(conv.pixels, conv.depth) <= _LARGEST_NARROW_INDEX:
        return []
    return [Problem("batch", "a CUDA convolution has under 2³¹ pixels, and terms in each sum.")]
