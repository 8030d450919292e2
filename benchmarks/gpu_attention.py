"""Tune float16 attention on this GPU, and time it beside PyTorch's scaled_dot_product_attention.

Each of PyTorch's backends that takes the shape is timed, and the fastest counts.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import beside_pytorch

from fusetune.errors import InputError
from fusetune.operators.attention.keys import TOP_LEFT
from fusetune.operators.attention.workload import Attention

SHAPES = (
    *("32x12x128x64", "8x12x512x64+mask", "2x16x2048x64", "2x16x2048x64+causal"),
    *("2x16x2048x128", "1x32/8x2048x128+causal"),
    *("2x8x4096/77x40", "4x32/8x1/8192x128"),  # cross-attention, and one step of decoding
)
SYNTAX = "BATCHxHEADS[/KV_HEADS]xLENGTH[/KV_LENGTH]xHEAD_SIZE[+causal][+mask], masked by key"
_SIZE = r"([1-9]\d{0,8})"
_SHAPE = rf"{_SIZE}x{_SIZE}(?:/{_SIZE})?x{_SIZE}(?:/{_SIZE})?x{_SIZE}(\+causal)?(\+mask)?"


def parse_attention(shape: str) -> Attention:
    if not (found := re.fullmatch(_SHAPE, shape)):
        raise InputError(f"{shape} is no shape. Give one such as {SHAPES[5]}.")
    batch, heads, kv_heads, length, kv_length, head_size, causal, mask = found.groups()
    sizes = batch, heads, kv_heads or heads, length, kv_length or length, head_size
    return Attention(
        *map(int, sizes), "float16", TOP_LEFT if causal else "", ("batch", "key") if mask else ()
    )


def rivals(attention: Attention) -> dict[str, beside_pytorch.Rival]:
    from torch.nn import functional
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(backend: Any, *inputs: Any) -> Any:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                *inputs, is_causal=bool(attention.causal), enable_gqa=attention.group > 1
            )

    backends = {
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "math": SDPBackend.MATH,
    }
    return {name: partial(attend, backend) for name, backend in backends.items()}


if __name__ == "__main__":
    beside_pytorch.main(
        beside_pytorch.Benchmark("attention", __doc__, SHAPES, SYNTAX, parse_attention, rivals)
    )
