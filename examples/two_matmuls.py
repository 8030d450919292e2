"""x(1, 64) times two (64, 128) weights, concatenated. Tune it with two_matmuls.yaml."""

from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Model:
    @R.function
    def main(
        x: R.Tensor((1, 64), "float32"),
        w1: R.Tensor((64, 128), "float32"),
        w2: R.Tensor((64, 128), "float32"),
    ):
        with R.dataflow():
            y = R.concat([R.matmul(x, w1), R.matmul(x, w2)], axis=1)
            R.output(y)
        return y
