"""Fetch pretrained MiniLM and ResNet-50, with real inputs and the peers' own int8 versions.

It needs torch, transformers, onnxscript, onnxruntime, openvino, nncf and scikit-image. The texts
are the Python manual's, and the photographs are scikit-image's. Each model gets samples for the
tuner and the peers to calibrate on, and fresh inputs from other texts or photographs.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

LENGTH, SIZE = 96, 224
_PHOTOGRAPHS = [
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "camera",
    "coins",
    "brick",
    "immunohistochemistry",
]
_FRESH_PHOTOGRAPHS = ["stereo_motorcycle", "hubble_deep_field", "grass", "clock"]

Arrays = dict[str, Any]


def save(folder: Path, name: str, samples: Iterable[Arrays]) -> None:
    for number, sample in enumerate(samples):
        np.savez(folder / f"{name}-{number:02}.npz", **sample)


def minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    for published, name in (("model", "minilm"), ("model_quantized", "minilm-published")):
        file = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{published}.onnx")
        shutil.copyfile(file, folder / f"{name}.onnx")
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    texts = [text for text in dict.fromkeys(topics.values()) if len(text) > 1000]
    settings = {"truncation": True, "max_length": LENGTH, "return_tensors": "np"}
    samples = [dict(tokenizer(text, **settings)) for text in texts[:14]]
    save(folder, "minilm-sample", samples[:6])
    save(folder, "minilm-fresh", samples[6:])


def crops(names: Sequence[str]) -> list[Arrays]:
    """Return the middle square of each photograph, normalised as for ImageNet."""
    import skimage

    found = []
    for name in names:
        image = getattr(skimage.data, name)()
        image = image[0] if isinstance(image, tuple) else image
        image = skimage.color.gray2rgb(image) if image.ndim == 2 else image
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        square = skimage.transform.resize(image[top : top + side, left : left + side], (SIZE, SIZE))
        pixels = ((square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
        found.append({"pixel_values": np.ascontiguousarray(pixels[None], np.float32)})
    return found


def resnet50(folder: Path) -> None:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import nncf
    import openvino
    import torch
    import transformers
    from onnxruntime import quantization

    samples, file = crops(_PHOTOGRAPHS), folder / "resnet50.onnx"
    save(folder, "resnet50-sample", samples)
    save(folder, "resnet50-fresh", crops(_FRESH_PHOTOGRAPHS))
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    example = (torch.from_numpy(samples[0]["pixel_values"]),)
    torch.onnx.export(
        model,
        example,
        file,
        output_names=["logits"],
        opset_version=18,
        external_data=False,
        verbose=False,
    )

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._left = iter(samples)

        def get_next(self) -> Arrays | None:
            return next(self._left, None)

    for name, form in (("qdq", "QDQ"), ("qlinear", "QOperator")):
        quantization.quantize_static(
            file,
            folder / f"resnet50-{name}.onnx",
            Reader(),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    quantised = nncf.quantize(openvino.Core().read_model(file), nncf.Dataset(samples))
    openvino.save_model(quantised, folder / "resnet50-nncf.xml", compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    minilm(folder)
    resnet50(folder)


if __name__ == "__main__":
    main()
