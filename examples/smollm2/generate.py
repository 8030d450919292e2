"""Generate text with the export of model.yaml, and check each token against onnxruntime's.

tune run examples/smollm2/model.yaml
tune export examples/smollm2/model.yaml --out out/smollm2
uv run --with tokenizers examples/smollm2/generate.py out/smollm2 "What is a cache?"
"""

import argparse
import time
from pathlib import Path

import numpy as np

import fusetune as ft

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = 2  # the token <|im_end|>
LONGEST_CALL = 128  # model.yaml's largest length
EMPTY_CACHE = [np.zeros((1, 3, 0, 64), np.float32)] * 60  # a key and a value for each layer


def generate(step, prompt):
    """Yield the likeliest tokens. `step` maps tokens and a cache to logits and a longer cache."""
    cache = EMPTY_CACHE
    for start in range(0, len(prompt), LONGEST_CALL):
        logits, *cache = step(np.array([prompt[start : start + LONGEST_CALL]]), *cache)
    while True:
        yield (token := int(logits.argmax()))
        logits, *cache = step(np.array([[token]]), *cache)


def onnxruntime_step(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def answer(name, step, prompt, most):
    start, tokens = time.perf_counter(), []
    for token in generate(step, prompt):
        tokens.append(token)
        if token == END or len(tokens) == most:
            break
    print(f"{name}: {len(tokens) / (time.perf_counter() - start):.1f} tokens a second")
    return tokens


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("export")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--files", type=Path, default=Path(__file__).parent)
    given = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(given.files / "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(given.question)).ids
    ours = answer("fusetune", ft.load(given.export), prompt, given.tokens)
    theirs = answer(
        "onnxruntime", onnxruntime_step(given.files / "model.onnx"), prompt, given.tokens
    )
    print(f"\n{tokenizer.decode(ours)}\n")
    if ours != theirs:
        raise SystemExit(f"onnxruntime's tokens differ: {tokenizer.decode(theirs)}")
    print(f"All {len(ours)} tokens are the same as onnxruntime's.")


if __name__ == "__main__":
    main()
