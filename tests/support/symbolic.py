"""Compile a family's program in this process, with its named sizes as its last parameters."""

import tvm

from fusetune.sizes import symbols_of, variable_of


def taking_sizes(program, kernel, target, name=None):
    function = program.module[name or kernel.function]
    parameters = [*function.params, *map(variable_of, symbols_of(kernel))]
    function = tvm.tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)
    return tvm.tirx.build(function, program.tvm_target(target), pipeline=program.pipeline)
