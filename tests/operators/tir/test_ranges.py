"""TVM's own definitions of operators, built once and run at many sizes against numpy's."""

import os

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import Argument
from fusetune.devices import host
from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.operators.tir.space import LOOPS
from fusetune.passes.fallback import as_workload
from fusetune.passes.flattening import definition_of
from fusetune.passes.indices import clip_indices
from fusetune.passes.rewriting import Writer, bindings
from fusetune.sizes import Symbol, at, symbols_of
from fusetune.spaces.codegen.vector import index
from fusetune.spaces.family import lower
from fusetune.workloads.graph.kernels import Fallback, named_sizes
from tests.support.gpus import H100
from tests.support.symbolic import taking_sizes

PAST, LENGTH = Symbol("past", 0, 200).size, Symbol("length", 1, 100).size
TOTAL = PAST + LENGTH
POINTS = [{"past": p, "length": n} for p, n in ((0, 1), (1, 1), (0, 5), (7, 3), (131, 97))]


def _mask(emit):
    rows = emit(R.reshape(emit(R.arange(index(PAST), index(TOTAL), 1, "int64")), (LENGTH, 1)))
    return R.astype(emit(R.less_equal(emit(R.arange(index(TOTAL))), rows)), "float32")


def _gather(emit, x, places):
    call = R.gather_elements(x, places, 1)
    return clip_indices(emit.__self__, None, call)


def _windows(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)


def _standardised(x):
    groups = x.reshape(2, 2, -1).astype("float64")
    centred = groups - groups.mean(2, keepdims=True)
    return (centred / np.sqrt(groups.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


# The inputs' shapes (in a list for integers), the result's shape, Relax, and numpy.
CASES = {
    "mask": ([], (LENGTH, TOTAL), _mask, lambda p, n: np.tri(n, p + n, p)),
    "positions": (
        [],
        (LENGTH,),
        lambda _: R.arange(index(PAST), index(TOTAL), 1, "int64"),
        lambda p, n: np.arange(p, p + n),
    ),
    "embedding": (
        [(5, 96), [LENGTH]],
        (LENGTH, 96),
        lambda _, table, ids: R.take(table, ids, 0, mode="clip"),
        lambda p, n, table, ids: table.take(ids, 0, mode="clip"),
    ),
    "sum": ([(PAST, 48)], (48,), lambda _, x: R.sum(x, [0]), lambda p, n, x: x.sum(0)),
    "running_sum": (
        [(LENGTH, PAST, 2)],
        (LENGTH, PAST, 2),
        lambda _, x: R.cumsum(x, 1),
        lambda p, n, x: x.cumsum(1),
    ),
    "slice": (
        [(3, TOTAL, 32)],
        (3, LENGTH, 32),
        lambda _, x: R.strided_slice(x, [1], [index(PAST)], [index(TOTAL)], assume_inbound=True),
        lambda p, n, x: x[:, p:],
    ),
    "shuffle": (
        [(LENGTH, TOTAL, 2, 2)],
        (2 * LENGTH, 2 * TOTAL),
        lambda emit, x: R.reshape(emit(R.permute_dims(x, [0, 2, 1, 3])), (2 * LENGTH, 2 * TOTAL)),
        lambda p, n, x: x.transpose(0, 2, 1, 3).reshape(2 * n, -1),
    ),
    "group_norm": (
        [(2, 4, TOTAL), (4,), (4,)],
        (2, 4, TOTAL),
        lambda _, x, scale, shift: R.nn.group_norm(x, scale, shift, 2, 1, [2]),
        lambda p, n, x, scale, shift: _standardised(x) * scale[:, None] + shift[:, None],
    ),
    "triangle": (
        [],
        (LENGTH, TOTAL),
        lambda emit: R.tril(emit(R.ones((LENGTH, TOTAL), "float32")), index(PAST)),
        lambda p, n: np.tri(n, p + n, p),
    ),
    "gather": (
        [(2, LENGTH), [2, PAST]],
        (2, PAST),
        _gather,
        lambda p, n, x, i: np.take_along_axis(x, np.where(i < 0, i + n, i).clip(0, n - 1), 1),
    ),
    "joining": (
        [(2, PAST, 8), (2, LENGTH, 8)],
        (2, TOTAL, 8),
        lambda _, old, new: R.concat([old, new], 1),
        lambda p, n, old, new: np.concatenate([old, new], 1),
    ),
    "mean": (
        [(PAST, TOTAL)],
        (PAST,),
        lambda _, x: R.mean(x, [1]),
        lambda p, n, x: x.mean(1),
    ),
    "softmax": (
        [(LENGTH, PAST)],
        (LENGTH, PAST),
        lambda _, x: R.nn.softmax(x, 0),
        lambda p, n, x: np.exp(x) / np.exp(x).sum(0),
    ),
    "matmul": (
        [(LENGTH, PAST), (PAST, 64)],
        (LENGTH, 64),
        lambda emit, a, b: R.nn.relu(emit(R.matmul(a, b))),
        lambda p, n, a, b: np.maximum(a @ b, 0),
    ),
    "convolution": (
        [(LENGTH, 2, TOTAL), (4, 2, 3)],
        (LENGTH, 4, (TOTAL + 1) // 2),
        lambda _, x, w: R.nn.conv1d(x, w, strides=2, padding=1),
        lambda p, n, x, w: np.einsum("nclk,ock->nol", _windows(x)[:, :, ::2], w),
    ),
}


def fallback(name, folder):
    shapes, result_shape, write, _ = CASES[name]
    inputs = [
        Argument(f"array{n}", tuple(shape), "int64" if isinstance(shape, list) else "float32")
        for n, shape in enumerate(shapes)
    ]
    writer = Writer([relax.Var(e.name, relax.TensorType(e.shape, e.dtype)) for e in inputs])
    emit, names = writer.emit, iter(range(99))
    writer.emit = lambda value, name="": emit(value, f"value{next(names)}")
    writer.emit.__self__ = writer
    result = writer.emit(write(writer.emit, *writer.params))
    module = tvm.IRModule({"main": writer.finish([result])})
    (file := folder / f"{name}.json").write_text(tvm.ir.save_json(module))
    calls = [*bindings(module["main"])][:-1]
    wiring = ";".join(definition_of(module, call) for _, call in calls)
    arguments = (*inputs, Argument("result", result_shape, str(result.ty.dtype)))
    members, sources = (tuple(e.name for e in each) for each in ([v for v, _ in calls], inputs))
    named = named_sizes(wiring, arguments)
    return Fallback(wiring, arguments, str(file), members, sources, name, named)


def built(kernel, target):
    workload = as_workload(kernel, target)
    assert workload.nest, "it would have no schedule"
    program = lower([LOOPS], workload, target, {})
    return taking_sizes(program, kernel, target, "kernel")


def _tensor(array, device):
    """A GPU allocates nothing that is empty, so this views a larger array."""
    longer = tvm.runtime.tensor(np.append(array, array.dtype.type(0)), device)
    return longer._create_view(array.shape)


def check(name, kernel, function, point, device="cpu"):
    rng, (*inputs, result) = np.random.default_rng(0), at(kernel.arguments, point)
    arrays = [
        rng.integers(-9, 9, e.shape) if e.dtype == "int64" else rng.random(e.shape, "float32") - 0.3
        for e in inputs
    ]
    unwritten = np.full(result.shape, 77, result.dtype)
    tensors = [_tensor(each, tvm.device(device)) for each in (*arrays, unwritten)]
    function(*tensors, *(point[each.name] for each in symbols_of(kernel)))
    expected = CASES[name][-1](point["past"], point["length"], *arrays)
    found = tensors[-1].numpy() if unwritten.size else unwritten
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=str(point))


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=[pytest.mark.slow] * (n > 5)) for n, e in enumerate(CASES)]
)
def test_one_build_is_right_at_every_size(name, tmp_path):
    kernel = fallback(name, tmp_path)
    function = built(kernel, host.host_cpu(2))
    for point in POINTS:
        check(name, kernel, function, point)


def _check_on_a_gpu(folder, names):
    def compiled(source, *_):
        compile_cubin(source, H100.build_arch, folder)
        return bytearray((folder / "kernel.cubin").read_bytes())

    tvm.register_global_func("tvm_callback_cuda_compile", compiled, override=True)
    for name in names:
        kernel = fallback(name, folder)
        built(kernel, H100).export_library(str(folder / f"{name}.so"))
        function = tvm.runtime.load_module(str(folder / f"{name}.so"))["kernel"]
        for point in POINTS[:-1]:
            check(name, kernel, function, point, "cuda")


@pytest.mark.slow
def test_on_the_emulated_gpu(on_stand_in, tmp_path):
    names = os.environ.get("NAMES", "running_sum").split()
    on_stand_in(_check_on_a_gpu, tmp_path, names, folder=tmp_path)


def test_at_a_point_it_is_a_workload_of_its_own(tmp_path):
    kernel = fallback("positions", tmp_path)
    first, second = (kernel.at_sizes({"past": past, "length": 3}) for past in (2, 7))
    assert kernel.tuned_as is None and second.tuned_as is second
    assert first.arguments == second.arguments and first.name != second.name
    target = host.host_cpu(1)
    assert as_workload(second, target).name == second.name
    assert as_workload(second, target).case(0)[1][0].tolist() == [7, 8, 9]
