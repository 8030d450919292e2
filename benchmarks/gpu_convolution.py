"""Tune float16 convolutions on this GPU, and time them beside PyTorch's.

PyTorch runs cuDNN on channels-last arrays, in benchmark mode. Where cuDNN can fuse the epilogue,
that form is timed too.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import beside_pytorch

from fusetune.errors import InputError
from fusetune.operators.conv.keys import EPILOGUES
from fusetune.operators.conv.workload import Conv
from fusetune.workloads.epilogues import parse_steps

SHAPES = (
    # ResNet-50's stem, and each kind of layer in its blocks.
    *("32x224x3-64k7s2+bias+relu", "32x56x64-64k3+bias+relu", "32x28x128-128k3+bias+relu"),
    *("32x14x256-256k3+bias+relu", "32x7x512-512k3+bias+relu", "1x14x256-256k3+bias+relu"),
    *("32x28x512-128k1+bias+relu", "32x14x256-1024k1+bias+residual+relu", "32x56x256-512k1s2+bias"),
    # Depthwise layers of MobileNetV2 and of ConvNeXt.
    *(
        "32x56x144-144k3g144+bias+relu6",
        "32x112x96-96k3s2g96+bias+relu6",
        "32x14x384-384k7g384+bias",
    ),
)
SYNTAX = "BATCHxSIZExIN-OUTkKERNEL[sSTRIDE][gGROUPS][+STEP...], padded by half of the kernel"
_SIZE = r"([1-9]\d{0,8})"
_SHAPE = rf"{_SIZE}x{_SIZE}x{_SIZE}-{_SIZE}k{_SIZE}(?:s{_SIZE})?(?:g{_SIZE})?((?:\+\w+)*)"


def parse_conv(shape: str) -> Conv:
    if not (found := re.fullmatch(_SHAPE, shape)):
        raise InputError(f"{shape} is no shape. Give one such as {SHAPES[0]}.")
    *numbers, epilogue = found.groups()
    batch, size, inputs, outputs, kernel, stride, groups = (int(each or 1) for each in numbers)
    try:
        steps = parse_steps(EPILOGUES, epilogue)
    except ValueError as error:
        raise InputError(f"{shape}: the epilogue {error}") from None
    window = (kernel, kernel), (stride, stride), (kernel // 2,) * 4, (1, 1)
    return Conv(batch, (size, size), inputs, outputs, *window, groups, "float16", "nhwc", steps)


def rivals(conv: Conv) -> dict[str, beside_pytorch.Rival]:
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    window = conv.stride, conv.padding[:2], conv.dilation, conv.groups
    activations = {
        **{
            name: partial(getattr(functional, name), inplace=True)
            for name in ("relu", "relu6", "silu", "hardswish")
        },
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    }

    def separate(x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
        has_bias_first = conv.epilogue[:1] == ("bias",)
        y = functional.conv2d(x, w, bias if has_bias_first else None, *window)
        for step in conv.epilogue[has_bias_first:]:
            if step in activations:
                y = activations[step](y)
            else:
                y += residual if step == "residual" else bias[:, None, None]
        return y

    def fused(x: Any, w: Any, bias: Any, residual: Any = None) -> Any:
        if residual is None:
            return torch.cudnn_convolution_relu(x, w, bias, *window)
        return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias, *window)

    def channels_last(form: beside_pytorch.Rival, *inputs: Any) -> Any:
        """Call a form on views that have PyTorch's order of axes, and ours in memory."""
        views = (each.permute(0, 3, 1, 2) if each.ndim == 4 else each for each in inputs)
        named = {argument.name: view for argument, view in zip(conv.inputs, views, strict=True)}
        return form(**named).permute(0, 2, 3, 1)

    forms = {"separate": separate}
    if conv.epilogue in (("bias", "relu"), ("bias", "residual", "relu")):
        forms["fused"] = fused
    return {name: partial(channels_last, form) for name, form in forms.items()}


if __name__ == "__main__":
    beside_pytorch.main(
        beside_pytorch.Benchmark("convolution", __doc__, SHAPES, SYNTAX, parse_conv, rivals)
    )
