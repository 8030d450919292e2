"""Compile CUDA source for the CPU, with each instruction of its inline PTX as a call of its model.

The stand-in driver runs this on a module's image. For a cubin, the source is the one that lies
beside a copy of it, under $TMPDIR or the working folder.
"""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

# By opcode. {0}, {1} and so on are its operands, and the named fields are parts of the opcode.
_TENSOR = r"cp\.async\.bulk\.tensor\.3d\."
_TENSOR_LOAD = _TENSOR + r"shared::cluster\.global\.mbarrier::complete_tx::bytes"
_MMA = r"mma\.sync\.aligned\.m16n8k(?P<k>\d+)\.row\.col\."
_MODELS = {
    r"\.reg": "bool {1}",
    r"setp\.ne\.b32": "{0} = {1} != {2}",
    r"selp\.u32": "{0} = {3} ? {1} : {2}",
    r"cvt\.f32\.f16": "{0} = to_float(f16, {1})",
    r"cvt\.rn\.f16\.f32": "{0} = from_float(f16, {1})",
    r"cvt\.rn\.(?P<t>b?f16)x2\.f32": "{0} = from_float({t}, {1}) << 16 | from_float({t}, {2})",
    r"ex2\.approx\.ftz\.f32": "{0} = __builtin_exp2f({1})",
    r"rcp\.approx\.ftz\.f32": "{0} = 1 / {1}",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16": "ldmatrix(false, {0}, {1})",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared\.b16": "ldmatrix(true, {0}, {1})",
    _MMA + r"(?P<s>\w+)\.(?P<a>\w+)\.(?P<b>\w+)\.(?P=s)": (
        "mma({s}, {a}, {b}, {k}, {0}, {1}, {2}, {3})"
    ),
    r"prefetch\.global\.L1": "*(const volatile char*){0}",
    r"cp\.async\.c[ag]\.shared\.global(\.L2::128B)?": "cp_async({0}, {1}, {2}, {3})",
    r"cp\.async\.commit_group": "commit(copies)",
    r"cp\.async\.wait_group": "wait(copies, {0})",
    r"mbarrier\.init\.shared::cta\.b64": "mbarrier_init({0}, {1})",
    r"mbarrier\.arrive\.shared::cta\.b64": "mbarrier_arrive({1}, 0, false)",
    r"mbarrier\.arrive\.shared::cluster\.b64": "mbarrier_arrive({1}, 0, true)",
    r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64": "mbarrier_arrive({1}, {2}, false)",
    r"mbarrier\.try_wait\.parity\.shared::cta\.b64": "{0} = mbarrier_try_wait({1}, {2})",
    r"mapa\.shared::cluster\.u32": "{0} = mapa({1}, {2})",
    r"fence\.mbarrier_init\.release\.cluster|barrier\.cluster\.arrive": "",
    r"barrier\.cluster\.wait": "cluster_wait()",
    r"fence\.proxy\.async\.shared::cta": "fence_proxy()",
    _TENSOR_LOAD: "tensor_load({0}, {1}, {2}, -1)",
    _TENSOR_LOAD + r"\.multicast::cluster": "tensor_load({0}, {1}, {2}, {3})",
    _TENSOR + r"global\.shared::cta\.bulk_group": "tensor_store({0}, {1})",
    r"cp\.async\.bulk\.commit_group": "commit(stores)",
    r"cp\.async\.bulk\.wait_group\.read": "wait(stores, {0})",
    r"wgmma\.fence\.sync\.aligned": "wgmma_fence()",
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k16\.f32\.(?P<t>\w+)\.(?P=t)": (
        "wgmma({t}, {t}, {n}, {0}, {1}, {2}, {3}, {4}, {5}, {6}, {7})"
    ),
    # Integers can be neither negated nor transposed, so the instruction has no such operands.
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k32\.s32\.(?P<a>[su]8)\.(?P<b>[su]8)": (
        "wgmma({a}, {b}, {n}, {0}, {1}, {2}, {3}, 1, 1, false, false)"
    ),
    r"wgmma\.commit_group\.sync\.aligned": "commit(products)",
    r"wgmma\.wait_group\.sync\.aligned": "wait(products, {0})",
}
_ASM = re.compile(r'(?:asm(?: volatile)?|__asm__ __volatile__)\(((?:\s*"[^"]*")+)(.*?)\);', re.S)
_TVM_TYPES = """
using half = _Float16; using uchar = unsigned char; using uint = unsigned;
using int8_t = signed char; using int64_t = long long; using uint64_t = unsigned long long;
struct nv_bfloat16 { unsigned short bits;
  operator float() const { return __uint_as_float(bits << 16); } };
struct alignas(4) half2 { half x, y; }; struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; }; struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
#define make_float4(...) float4{__VA_ARGS__}
#define make_half2(...) half2{__VA_ARGS__}
#define make_float2(...) float2{__VA_ARGS__}
#define make_int2(...) int2{__VA_ARGS__}
"""
_CALLER = """
template <unsigned...> struct Places {};
template <class... T, unsigned... I>
void call(void (*kernel)(T...), void** arguments, Places<I...>) {
  kernel(*(T*)arguments[I]...);
}
template <class... T> void call(void (*kernel)(T...), void** arguments) {
  call(kernel, arguments, Places<__integer_pack(unsigned(sizeof...(T)))...>());
}
template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class... T> constexpr emulator::Parameters parameters(void (*)(T...)) {
  return {{{sizeof(T), is_pointer<T>}...}, sizeof...(T)};
}
"""


def _asm_as_calls(statement):
    text = "".join(re.findall(r'"([^"]*)"', statement[1])).replace("\\n", " ").strip()
    bound = re.split(r'"[=+]?[rflhn]"', statement[2].removesuffix('"memory"'))[1:]
    values = [value.rstrip(" \n,:") for value in bound]

    def operand(word):
        word = re.sub(r"[\[\]{}]", "", word) if word[0] == "[" else word
        return re.sub(r"%(\d+)", lambda n: "&" * (word[0] == "{") + values[int(n[1])], word)

    calls = []
    for instruction in filter(None, map(str.strip, re.sub(r"^\{|\}$", "", text).split(";"))):
        opcode, rest = re.fullmatch(r"([\w.:]+)(.*)", instruction).groups()
        operands = [*map(operand, re.findall(r"\[.*?\]|\{.*?\}|[^\s,]+", rest))]
        ((parts, model),) = [(m, v) for k, v in _MODELS.items() if (m := re.fullmatch(k, opcode))]
        assert f"{{{len(operands) - 1}}}" in model or not (model and operands), instruction
        calls.append(model.format(*operands, **parts.groupdict()))
    return "{ using namespace ptx; " + "".join(f"{call}; " for call in calls) + "}"


def translate(source):
    if "#include" in source:  # TVM's, whose preamble is for NVIDIA's compilers
        start = re.search(
            r'__forceinline__ __device__ void fusetune_|extern "C" __global__', source
        )
        source = _TVM_TYPES + source[start.start() :]
    code = _ASM.sub(_asm_as_calls, source)
    code = re.sub(
        r"extern __shared__ .* (\w+)\[\];", r"auto* \1 = emulator::dynamic_shared();", code
    )
    code = re.sub(
        r"__shared__ \w+\(\d+\) ([\w ]+) (\w+)\[(\w+)\];",
        r"auto* \2 = (\1*)emulator::static_shared(\3 * sizeof(\1));",
        code,
    )
    code += _CALLER
    cluster = re.search(r"__cluster_dims__\((\d+)", code)
    found = re.findall(
        r"__global__ void (\w+ )?(?:__launch_bounds__\(([^,)]*).*?\)\s+)?(\w+)\(", code
    )
    kernels = {
        name: (bool(clustered and cluster), bound)
        for clustered, bound, name in found
        if name != "name"
    }
    kernels |= dict.fromkeys(re.findall(r"^COMPARE\((\w+)", code, re.M), (False, ""))
    for name, (clustered, bound) in kernels.items():
        body = f"[](void** arguments) {{ call({name}, arguments); }}"
        limits = f"{cluster[1] if clustered else 1}, {bound or 1024}"
        code += f"emulator::Kernel emulated_{name} = {{{body}, parameters({name}), {limits}}};\n"
    return code


def _source_of(image):
    if not image.startswith(b"\x7fELF"):
        return image.decode()
    for folder in (os.environ.get("TMPDIR", "."), os.environ.get("STAND_IN_BUILDS", ".")):
        for parent, _, names in os.walk(folder):
            with contextlib.suppress(OSError):  # builds come and go
                for cubin in (Path(parent, name) for name in names if name.endswith(".cubin")):
                    if cubin.read_bytes().startswith(image):
                        return cubin.with_suffix(".cu").read_text("utf-8")
    sys.exit("The cubin's source was not found.")


def _compile(source, library):
    # A misaligned load or store is a fault on a GPU, so it is a trap here.
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-Wno-psabi", "-fno-gnu-unique"]
    flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    flags += ["-include", Path(__file__).with_name("device.h")]
    flags += ["-pipe", "-nodefaultlibs"]  # the emulator brings them, and linking them is slow
    inputs = ["-xc++", "-", "-xnone", library.with_name("libemulator.so"), "-lgcc"]
    command = ["g++", *flags, *inputs, "-o", library]
    subprocess.run(command, input=translate(source).encode(), check=True)


if __name__ == "__main__":
    image = Path(sys.argv[1])  # named as the library should be, but for this process's own suffix
    source = _source_of(image.read_bytes())
    # Cubins for different GPUs share one translation.
    shared = image.with_name(hashlib.sha256(source.encode()).hexdigest())
    if not shared.exists():
        _compile(source, image)
        image.replace(shared)
    with contextlib.suppress(FileExistsError):
        image.with_suffix(".so").symlink_to(shared)
