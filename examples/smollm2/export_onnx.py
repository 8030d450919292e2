"""Write SmolLM2-135M-Instruct, by Hugging Face, as an ONNX file with a key-value cache.

    uv run --with torch --with transformers --with onnxscript examples/smollm2/export_onnx.py

It downloads 270 MB, and writes model.onnx, sample.npz and tokenizer.json beside itself, or into
the folder that it is given.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A tuner tries many kernels for one product of matrices, and keeps the fastest that is right."
)


class Step(torch.nn.Module):
    """Takes new tokens and the cache, and gives the next token's logits and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = DynamicCache()
        for number, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], number)
            cache.layers[number].keys, cache.layers[number].values = keys, values
        logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    earlier, new = tokenizer(TEXT, return_tensors="pt").input_ids.tensor_split([12], dim=1)
    layers = model(earlier).past_key_values.layers
    past = [each for layer in layers for each in (layer.keys, layer.values)]
    names = [f"{number}.{kind}" for number in range(len(layers)) for kind in ("key", "value")]
    inputs = ["input_ids", *(f"past.{name}" for name in names)]

    length, past_length = (torch.export.Dim(n, max=4096) for n in ("length", "past_length"))
    torch.onnx.export(
        Step(model).eval(),
        (new, past),
        folder / "model.onnx",
        input_names=inputs,
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: length}, [{2: past_length}] * len(past)),
    )
    np.savez(folder / "sample.npz", **dict(zip(inputs, (new, *past), strict=True)))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
