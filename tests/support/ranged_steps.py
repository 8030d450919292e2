"""Graphs whose sizes vary, written node by node, and their kernels compiled in this process."""

import numpy as np
import tvm
import tvm_ffi

from fusetune.arrays import narrow, widen
from fusetune.export.tensors import view
from fusetune.operators.registry import model_families, patterns_for
from fusetune.sizes import at, symbols_of, variable_of
from fusetune.spaces.family import lower
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.patterns import step_of

_MARGIN = 64  # elements on either side of each array


class Nodes:
    def __init__(self, dtype="float32"):
        self.nodes, self._dtype = {}, dtype

    def add(self, op, kind, shape, *inputs, **more):
        name, names = f"n{len(self.nodes)}", tuple(each.name for each in inputs)
        self.nodes[name] = Node(name, op, kind, tuple(shape), self._dtype, names, **more)
        return self.nodes[name]

    def input(self, *shape):
        return self.add("input", Kind.INPUT, shape)

    def scalar(self, number):
        return self.add("constant", Kind.CONSTANT, (), numbers=(number,))

    def map(self, op, *inputs):
        return self.add(op, Kind.MAP, inputs[0].shape, *inputs)

    def row(self, op, x, keeps_shape=True):
        return self.add(op, Kind.ROW, x.shape if keeps_shape else (*x.shape[:-1], 1), x)

    def view(self, x, shape, *moves):
        return self.add("view", Kind.VIEW, shape, x, moves=moves or (("reshape", shape),))

    def permute(self, x, *axes):
        return self.view(x, [x.shape[axis] for axis in axes], ("permute", axes))

    def slice(self, x, axis, start, count):
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.view(x, shape, ("slice", axis, start, count, 1))

    def concat(self, a, b, axis):
        shape = (*a.shape[:axis], a.shape[axis] + b.shape[axis], *a.shape[axis + 1 :])
        return self.add("concat", Kind.OTHER, shape, a, b)

    def matmul(self, a, b):
        return self.add("matmul", Kind.MATMUL, (*a.shape[:-1], b.shape[-1]), a, b)

    def kernel(self):
        """The one kernel that computes all the nodes."""
        members = frozenset(name for name, node in self.nodes.items() if node.computed)
        graph = Graph(self.nodes, ([*self.nodes][-1],), "")
        return step_of(patterns_for("cpu").matchers, graph, members, False).kernel


def compiled(kernel, target, config):
    """A function of the kernel's arrays and then its sizes."""
    program = lower(model_families("cpu"), kernel, target, config)
    function = program.module[kernel.function]
    parameters = [*function.params, *map(variable_of, symbols_of(kernel))]
    function = tvm.tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
    module = tvm.IRModule({kernel.function: function})
    built = tvm.tirx.build(module, program.tvm_target(target), pipeline=program.pipeline)
    return tvm_ffi.Module.get_function(built, kernel.function)


def drawn(kernel, point, seed=0):
    rng, arguments = np.random.default_rng(seed), at(kernel.arguments[:-1], point)
    return [narrow(rng.standard_normal(each.size), each.dtype) for each in arguments]


def result(function, kernel, point, inputs):
    """Each array lies between NaNs, which spoil the result if they are used, and must survive."""
    arguments = at(kernel.arguments, point)
    padded = [narrow(np.full(a.size + 2 * _MARGIN, np.nan), a.dtype) for a in arguments]
    arrays = [each[_MARGIN:-_MARGIN] for each in padded]
    for array, given in zip(arrays[:-1], inputs, strict=True):
        array[...] = given
    pairs = zip(map(tvm_ffi.from_dlpack, arrays), arguments, strict=True)
    tensors = [view(array, each.shape, each.dtype) for array, each in pairs]
    function(*tensors, *(point[each.name] for each in symbols_of(kernel)))
    whole = widen(padded[-1], "float64")
    assert np.isnan([whole[:_MARGIN], whole[-_MARGIN:]]).all(), point
    return whole[_MARGIN:-_MARGIN]


def check_bounds(function, kernel, point, inputs=None):
    if any(each.size < 0 for each in at(kernel.arguments, point)):
        return  # as the span of an empty slice may be, and a tensor's shape in Python may not
    inputs = drawn(kernel, point) if inputs is None else inputs
    ours = result(function, kernel, point, inputs)
    if ours.size:
        low, high = kernel.at_sizes(point).bounds(inputs)
        is_bounded = ~np.isnan(low)
        assert is_bounded.any() and ((low <= ours) & (ours <= high))[is_bounded].all(), point
