"""An attention block with a residual and a layer norm. Tune it with attention.yaml.

`python attention.py` writes weights for the spec's `params`. Without them, they stay inputs.
"""

import numpy as np
from tvm import relax, tirx
from tvm.relax import op as R

WIDTH, HEADS = 128, 4
LINEARS = ("attention.query", "attention.key", "attention.value", "output")
SHAPES = {f"{name}.weight": (WIDTH, WIDTH) for name in LINEARS}
SHAPES |= {f"{name}.bias": (WIDTH,) for name in (*LINEARS, "norm")} | {"norm.weight": (WIDTH,)}


def build():
    length = tirx.Var("length", "int64")  # the spec fixes it
    x = relax.Var("x", relax.TensorType((1, length, WIDTH), "float32"))
    w = {name: relax.Var(name, relax.TensorType(s, "float32")) for name, s in SHAPES.items()}

    def linear(name, value):
        return R.add(R.matmul(value, w[f"{name}.weight"]), w[f"{name}.bias"])

    def heads(name, order):
        split = R.reshape(linear(f"attention.{name}", x), (1, length, HEADS, WIDTH // HEADS))
        return R.permute_dims(split, order)

    builder = relax.BlockBuilder()
    with builder.function("main", [x, *w.values()]):
        with builder.dataflow():
            scores = R.matmul(heads("query", (0, 2, 1, 3)), heads("key", (0, 2, 3, 1)))
            scores = R.multiply(scores, relax.const((WIDTH // HEADS) ** -0.5, "float32"))
            mixed = R.matmul(R.nn.softmax(scores), heads("value", (0, 2, 1, 3)))
            merged = R.reshape(R.permute_dims(mixed, (0, 2, 1, 3)), (1, length, WIDTH))
            summed = R.add(linear("output", merged), x)
            y = builder.emit_output(R.nn.layer_norm(summed, w["norm.weight"], w["norm.bias"], -1))
        builder.emit_func_output(y)
    return builder.get()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    np.savez("attention.npz", **{name: w / WIDTH**0.5 for name, w in weights.items()})
