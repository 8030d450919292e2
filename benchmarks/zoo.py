"""Export public architectures to ONNX with random weights, each with a sample and a spec.

It needs torch, transformers and onnxscript, and downloads nothing. `--small` makes the two-layer
versions in tests/samples/zoo.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True)
class Architecture:
    """A class of `transformers`, and the settings and input shapes of its two sizes."""

    model: str
    inputs: dict[str, tuple[int, ...]]
    small_inputs: dict[str, tuple[int, ...]]
    small: dict[str, Any]
    full: dict[str, Any] = field(default_factory=dict)


def _text(model: str, length: int, small: dict[str, Any], **full: Any) -> Architecture:
    shapes = ({"input_ids": (1, n), "attention_mask": (1, n)} for n in (length, 6))
    return Architecture(model, *shapes, {"vocab_size": 24, **small}, full)


def _vision(model: str, small: dict[str, Any], **full: Any) -> Architecture:
    return Architecture(model, *({"pixel_values": (1, 3, n, n)} for n in (224, 16)), small, full)


_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DECODER = _ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_EAGER = {"attn_implementation": "eager"}  # PyTorch can't export fused attention with a bias
ZOO = {
    "minilm": _text(
        "BertModel",
        128,
        _ENCODER | {"max_position_embeddings": 8},
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
    ),
    "t5": _text("T5EncoderModel", 128, _T5 | _EAGER, **_EAGER),
    "smollm2": _text(
        "LlamaForCausalLM",
        64,
        _DECODER,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        vocab_size=49152,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "distilgpt2": _text(
        "GPT2LMHeadModel",
        64,
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8},
        n_layer=6,
    ),
    "pythia": _text(
        "GPTNeoXForCausalLM",
        64,
        _ENCODER,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=6,
        num_attention_heads=8,
    ),
    "clip_text": _text(
        "CLIPTextModel", 77, _ENCODER | {"max_position_embeddings": 8, "eos_token_id": 2}
    ),
    "vit": _vision(
        "ViTModel",
        _ENCODER | {"image_size": 16, "patch_size": 4},
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=6,
    ),
    "swin": _vision(
        "SwinModel",
        {"image_size": 16, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
        | _EAGER,
        **_EAGER,
    ),
    "resnet50": _vision(
        "ResNetModel", {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]}
    ),
    "mobilenetv2": _vision(
        "MobileNetV2Model",
        {"depth_multiplier": 0.01, "min_depth": 2, "depth_divisible_by": 2, "expand_ratio": 2}
        | {"finegrained_output": False},
    ),
    "convnext": _vision(
        "ConvNextModel", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2Model",
        {"input_values": (1, 16000)},
        {"input_values": (1, 80)},
        _ENCODER
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
    ),
}


def sample(shapes: dict[str, tuple[int, ...]], seed: int = 0) -> dict[str, Any]:
    """Return inputs of these shapes. The end of a text is masked."""
    rng = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> Any:
        if name == "attention_mask":
            return (np.arange(shape[1]) < shape[1] * 7 // 8).astype("int64")[None]
        if name == "input_ids":
            return rng.integers(3, 24, shape)
        return rng.standard_normal(shape, np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def module_of(name: str, small: bool, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """Return a module that gives the architecture's first output, and a sample of its inputs."""
    import torch
    import transformers

    entry, _ = ZOO[name], torch.manual_seed(0)
    kind = getattr(transformers, entry.model)
    settings = (entry.small if small else entry.full) | settings
    model = kind(kind.config_class(**settings, use_cache=False)).eval()
    for parameter in model.parameters():  # or the exporter merges the norms and drops the biases
        if parameter.ndim == 1 or small:
            parameter.data += 0.1 * torch.randn_like(parameter)
    inputs = sample(entry.small_inputs if small else entry.inputs)

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *arrays: Any) -> Any:
            return self.model(**dict(zip(inputs, arrays, strict=True)))[0]

    return FirstOutput().eval(), inputs


def export(name: str, path: Path, small: bool, dynamo: bool, **settings: Any) -> None:
    import onnx
    import torch

    module, inputs = module_of(name, small, **settings)
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=[*inputs],
        output_names=["output"],
        opset_version=18,
        dynamo=dynamo,
        external_data=not small,
        verbose=False,
    )
    if small:  # the exporter's other notes are long, and hold this machine's paths
        stored = onnx.load(path)
        del stored.graph.value_info[:], stored.graph.metadata_props[:]
        for each in (*stored.graph.node, *stored.graph.initializer, *stored.graph.input):
            kept = [note for note in each.metadata_props if note.key == _SCOPES]
            del each.metadata_props[:]
            each.metadata_props.extend(kept)
        onnx.save(stored, path)
        return
    np.savez(path.with_suffix(".npz"), **inputs)
    workload = f"op: graph, onnx: {path.name}, sample: {path.stem}.npz"
    path.with_suffix(".yaml").write_text(f"workload: {{{workload}}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=[*ZOO], help=", ".join(ZOO))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    parser.add_argument("--layers", type=int, help="in place of the architecture's own number")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    settings = {"num_hidden_layers": options.layers} if options.layers else {}
    suffix = "-torchscript" * options.torchscript + f"-{options.layers}" * bool(options.layers)
    for name in options.names:
        path = options.out / f"{name}{suffix}.onnx"
        export(name, path, options.small, not options.torchscript, **settings)
        print(path, flush=True)


if __name__ == "__main__":
    main()
