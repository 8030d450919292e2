"""Compile generated CUDA for the CPU. It shows that a kernel is right, and nothing about speed.

As a script, for the stand-in driver: given a cubin, find the source that lies beside a copy of it
under $TMPDIR or the working folder, and compile that.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

_TYPES = {"f16": "half", "f32": "float", "s8": "signed char", "s32": "int"}
_ASM = re.compile(r"(?:asm volatile|__asm__ __volatile__)\((.*?)\s*\);\n", re.DOTALL)


def _model(statement):
    """An inline ldmatrix or mma as a call of its model."""
    text, rest = re.split(r'"\s*:', statement[1], maxsplit=1)
    operands = [
        piece.rstrip(" \n,:").removesuffix(': "memory"')
        for piece in re.split(r'"[=+]?[rf]"', rest)[1:]
    ]
    groups = [
        "{" + ", ".join("&" + operands[int(n)] for n in re.findall(r"%(\d+)", group)) + "}"
        for group in re.findall(r"\{(.*?)\}", text)
    ]
    if "ldmatrix.sync.aligned.m8n8.x4" in text:
        return f"emulator::ldmatrix({int('.trans' in text)}, {groups[0]}, {operands[4]});\n"
    shape, sums, items = re.search(r"aligned\.(\w+)\.row\.col\.(\w+)\.(\w+)", text).groups()
    assert shape == {"f16": "m16n8k16", "s8": "m16n8k32"}[items]
    return f"emulator::mma<{_TYPES[items]}, {_TYPES[sums]}>({', '.join(groups)});\n"


def compile_for_cpu(source, library):
    start = re.search(r'__forceinline__ __device__ void fusetune_|extern "C" __global__', source)
    code = _ASM.sub(_model, source[start.start() :])
    code = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uchar* \1 = dynamic_shared;", code)
    code = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 static", code)
    code = re.sub(r"\bconst (unsigned\* [ab] =) \(const ", r"\1 (", code)
    name, parameters = re.search(r"__launch_bounds__\(\d+\) (\w+)\((.*?)\)", code).groups()
    types = re.findall(r"([\w ]+\*) __restrict__", parameters)
    arguments = ", ".join(f"*({kind}*)arguments[{i}]" for i, kind in enumerate(types))
    code += f"""
extern "C" int launch(const unsigned* sizes, void** arguments) {{
  return emulator::launch(sizes, [=] {{ {name}({arguments}); }});
}}"""
    header = Path(__file__).with_suffix(".h")
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-w", "-fno-gnu-unique", "-include", header]
    subprocess.run(["g++", *flags, "-xc++", "-", "-o", library], input=code.encode(), check=True)


def launch(library, grid, warps, shared_bytes, arrays):
    """Run on numpy arrays, given in the order of the kernel's parameters."""
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    arguments = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, pointers))
    sizes = (ctypes.c_uint * 7)(*grid, 1, 32, warps, 1, shared_bytes)
    assert ctypes.CDLL(str(library)).launch(sizes, arguments) == 0


if __name__ == "__main__":
    cubin, library = Path(sys.argv[1]).read_bytes(), sys.argv[2]
    copies = [*Path(os.environ["TMPDIR"]).rglob("kernel.cubin"), *Path().rglob("kernel.cubin")]
    twin = next(path for path in copies if path.exists() and path.read_bytes().startswith(cubin))
    compile_for_cpu(twin.with_suffix(".cu").read_text(), library)
