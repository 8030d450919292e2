"""Stand-ins for NVIDIA's driver, runtime and cuBLASLt, which run kernels on the emulator.

They refuse what NVIDIA's references say is refused, and say nothing about speed.
"""

import shlex
import subprocess
import sys
from pathlib import Path

from fusetune.devices.cuda.libraries import header_folder

HERE = Path(__file__).parent
EMULATOR = HERE.with_name("emulator")
DRIVER, RUNTIME, CUBLAS = "libcuda.so.1", "libcudart.so.13", "libcublasLt.so.13"


def build(folder):
    """Gives the environment in which a process finds them in place of NVIDIA's.

    The driver lies in folder/driver, and the others in folder/nvidia/cu13/lib, as wheels put them.
    """
    driver, toolkit = folder / "driver", folder / "nvidia/cu13/lib"

    def compiling(library, sources, *flags):
        library.parent.mkdir(parents=True, exist_ok=True)
        whole = library.with_suffix(".cc")
        whole.write_text("".join(f'#include "{source}.cc"\n' for source in sources))
        command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        command += ["-isystem", header_folder(), whole, "-o", library, *flags]
        return subprocess.Popen(command)

    def wait(*compilers):
        assert {each.wait() for each in compilers} == {0}

    # A fortified longjmp refuses to change stacks, which is how the emulator switches threads.
    core, flags = (
        folder / "libemulator.so",
        ("-O1", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"),
    )
    parts = [HERE / name for name in ("contexts", "memory", "streams", "kernels")]
    objects = driver / "driver.o", toolkit / "cublas.o"
    wait(
        compiling(core, [EMULATOR / "machine", EMULATOR / "ptx"], *flags),
        compiling(objects[0], parts, "-c"),
        compiling(objects[1], [HERE / "cublas"], "-c"),
    )
    linked = core, f"-Wl,-rpath,{folder}"
    wait(compiling(driver / DRIVER, [], objects[0], *linked))
    wait(
        compiling(toolkit / RUNTIME, [HERE / "runtime"], driver / DRIVER, "-Wl,--default-symver"),
        compiling(toolkit / CUBLAS, [], objects[1], driver / DRIVER, *linked),
    )
    return {
        "LD_LIBRARY_PATH": f"{driver}:{toolkit}",
        "CUDA_VISIBLE_DEVICES": "0",
        "STAND_IN_FOLDER": str(folder),
        "STAND_IN_TRANSLATOR": shlex.join([sys.executable, "-IS", str(EMULATOR / "translate.py")]),
    }
