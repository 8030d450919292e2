"""Small ONNX files, spelt as exporters spell them."""

import numpy as np
import onnx
import onnx.parser

_LAYER = """
    q@ = Add("layer.@.self.query.bias", q0@)
    k@ = Add("layer.@.self.key.bias", k0@)
    v@ = Add("layer.@.self.value.bias", v0@)
    q1@ = Reshape(q@, heads)  q2@ = Transpose<perm = [0, 2, 1, 3]>(q1@)
    k1@ = Reshape(k@, heads)  k2@ = Transpose<perm = [0, 2, 3, 1]>(k1@)
    v1@ = Reshape(v@, heads)  v2@ = Transpose<perm = [0, 2, 1, 3]>(v1@)
    s@ = MatMul(q2@, k2@)  s1@ = Div(s@, two)  s2@ = Add(s1@, blocked)  p@ = Softmax(s2@)
    m@ = Einsum<equation = "bhqk,bhkd->bqhd">(p@, v2@)  m1@ = Reshape(m@, whole)
    d@ = MatMul(m1@, "layer.@.dense.weight")
    g@ = Div(d@, root)  g1@ = Erf(g@)  g2@ = Add(g1@, one)  g3@ = Mul(d@, g2@)  g4@ = Mul(g3@, half)
    r@ = Add(g4@, x@)
    x# = LayerNormalization(r@, "layer.@.norm.weight", "layer.@.norm.bias")
"""
VOCABULARY = 50


def write(path, signature, body, weights=(), opset=17, **saving):
    """`weights` maps names to shapes, or to arrays."""
    vendor = "com.microsoft" if "com.microsoft" in body else "vendor"
    header = f'<ir_version: {9 if opset < 21 else 10}, opset_import: ["": {opset}, "{vendor}": 1]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, shape in dict(weights).items():
        is_given = isinstance(shape, np.ndarray | np.generic)
        array = np.asarray(shape) if is_given else rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path, **saving)
    return path


def write_encoder(path, **saving):
    """Two layers of a BERT, 16 wide, with named sizes, a mask and numbered matmul weights."""
    body = """
    one = Constant<value = float {1}>()  two = Constant<value = float {2}>()
    half = Constant<value = float {0.5}>()  root = Constant<value = float {1.4142135}>()
    low = Constant<value = float {-3.4e38}>()  axes = Constant<value = int64[2] {1, 2}>()
    heads = Constant<value = int64[4] {0, 0, 2, 8}>()
    x0 = Gather("words.weight", ids)  whole = Shape(x0)
    seen = Cast<to = 1>(mask)  wide = Unsqueeze(seen, axes)
    unseen = Sub(one, wide)  blocked = Mul(unseen, low)
    """
    weights = {"words.weight": (VOCABULARY, 16)}
    for layer in range(2):
        for place, name in enumerate(("query", "key", "value")):
            numbered = f"onnx::MatMul_{10 * layer + place}"
            body += f'{name[0]}0{layer} = MatMul(x{layer}, "{numbered}")\n'
            weights |= {numbered: (16, 16), f"layer.{layer}.self.{name}.bias": (16,)}
        body += _LAYER.replace("@", f"{layer}").replace("#", f"{layer + 1}")
        weights[f"layer.{layer}.dense.weight"] = (16, 16)
        weights |= {f"layer.{layer}.norm.{part}": (16,) for part in ("weight", "bias")}
    inputs = "(int64[batch, length] ids, int64[batch, length] mask)"
    return write(path, f"{inputs} => (float[batch, length, 16] x2)", body, weights, **saving)


def tokens(seed, length=12):
    ids = np.random.default_rng(seed).integers(VOCABULARY, size=(1, length))
    return {"ids": ids, "mask": (np.arange(length) < length - 2 - seed).astype("int64")[None]}


def write_cnn(path):
    body = """
    a = Conv<pads = [1, 1, 1, 1]>(x, first, first_bias)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    variance = Abs(spread)
    d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, depthwise)
    e = BatchNormalization(d, scale, shift, mean, variance)
    f = Add(e, c)  g = GlobalAveragePool(f)  h = Flatten(g)
    i = Gemm<transB = 1>(h, head, head_bias)  y = Softmax(i)
    """
    weights = {
        "first": (8, 3, 3, 3),
        "depthwise": (8, 1, 3, 3),
        "head": (10, 8),
        "head_bias": (10,),
    }
    weights |= dict.fromkeys(("first_bias", "scale", "shift", "mean", "spread"), (8,))
    return write(path, "(float[N, 3, side, side] x) => (float[N, 10] y)", body, weights)
