"""Take a quantised ONNX file to the integer kernels, with its own scales and zero points.

    operators.py   Writes each operator as float, between DequantizeLinear and QuantizeLinear.
    integers.py    Has the operators of dynamic quantisation, whose sums are int32.
    weights.py     Keeps a weight's integers, while the passes take it for a float32 one.
    sinking.py     Moves each dequantisation down to its reader, in Relax.
    lowering.py    Rewrites the plain graph in the narrow nodes that `passes/narrowing/` lists.
    products.py    Gives each matmul and convolution its integer operands, if a kernel takes them.
    linear.py      Merges the scales and offsets between a product and the next rounding.
    drift.py       Makes onnxruntime an exact reference, and finds how far from it a model may be.

Until the last step the graph computes in float32, so whatever is left as it was is still right. A
quantised value's integers are its *levels*: value = (levels - zero point) * scale.
"""
