"""Compile the same code only once in a run of pytest, as ccache would.

Each kernel is still lowered, linked and checked every time. What TVM or NVRTC made is reused only
for the very same input. Commands that start cold, and bundles, reuse nothing.
"""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import tvm

from fusetune.devices.cuda import compiler
from fusetune.passes import references
from fusetune.runners import build
from fusetune.tuning.models import objects
from tests.support.remembering import remembered

_nvrtc = compiler._nvrtc


class _Built:
    """What tvm.tirx.build gives, but built only when a new file is asked of it."""

    def __init__(self, module, target, pipeline):
        self._arguments = module, target, pipeline
        self._key = tvm.ir.save_json(module), str(target), pipeline

    @cached_property
    def _real(self):
        return tvm.tirx.build(*self._arguments)

    def write_to_file(self, name):
        def make():
            self._real.write_to_file(name)
            return path.read_bytes()

        path = Path(name)
        path.write_bytes(remembered((self._key, path.suffix), make))


def _build(module, target, pipeline):
    if tvm.target.Target(target).kind.name == "llvm":
        return _Built(module, target, pipeline)
    return tvm.tirx.build(module, target, pipeline=pipeline)  # whose device code is always read


def _nvrtc_once(library, headers, source, cubin, arch):
    def make():
        return _nvrtc(library, headers, source, cubin, arch), cubin.read_bytes()

    log, image = remembered((library._name, headers, source.read_bytes(), arch), make)
    cubin.write_bytes(image)
    return log


def _unoptimised(module, target):
    return tvm.compile(module, tvm.target.Target({"kind": target, "opt-level": 0}))


def _tvm_with(**changed):
    return SimpleNamespace(**vars(tvm) | changed)


def compile_once():
    tirx = SimpleNamespace(**vars(tvm.tirx) | {"build": _build})
    build.tvm = objects.tvm = _tvm_with(tirx=tirx)
    compiler._nvrtc = _nvrtc_once
    # A small model's answers in float64 take far longer to optimise than to compute.
    references.tvm = _tvm_with(compile=_unoptimised)
