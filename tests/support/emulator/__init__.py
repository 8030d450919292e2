"""A stand-in CUDA driver that runs generated kernels on the CPU.

It shows that a kernel is right, as far as the PTX manual was read rightly, and nothing about speed.
"""

import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build_driver(folder):
    """Gives the environment in which a process finds it in place of NVIDIA's libraries."""
    name = "libcudart.so.13"
    whole = "".join(f'#include "{part}.cc"\n' for part in ("machine", "ptx", "driver"))
    flags = [
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-O1",
        f"-Wl,-soname,{name},--default-symver",
        "-I",
        HERE,
    ]
    subprocess.run(
        ["g++", *flags, "-xc++", "-", "-o", folder / name], input=whole.encode(), check=True
    )
    for alias in ("libcuda.so.1", "libcublas.so.13"):
        (folder / alias).symlink_to(name)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_FOLDER": str(folder),
        "STAND_IN_TRANSLATOR": shlex.join([sys.executable, "-IS", str(HERE / "translate.py")]),
    }
