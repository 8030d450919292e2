"""Instruction set extensions, from a spec to a server, a bundle and an export."""

from dataclasses import replace

import numpy as np
import pytest

import fusetune as ft
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, CpuTarget, extensions_of, target_named
from fusetune.errors import InputError
from fusetune.export.manifest import read_manifest
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import families_for
from fusetune.runners.bundle.contents import Batch, Contents, Packed, read_contents
from fusetune.runners.bundle.suitability import measured_as, this_machine
from fusetune.runners.protocol import Setup
from fusetune.runners.rpc import messages
from fusetune.runners.rpc.pool import why_unlike
from fusetune.spaces.dots import dot_for
from fusetune.spaces.union import family_space
from fusetune.spec.plan import read_plan
from fusetune.spec.stored import device_to_export_for
from fusetune.tuning.job import Job
from tests.export.test_kernel import case, write
from tests.support.jobs import GEMM, LIMITS
from tests.support.stores import confirmed, store

HERE = host.host_cpu(1)
FOREIGN = next(name for name in EXTENSIONS if name not in host.extensions())
RICH = CpuTarget("Xeon", "avx512", 1, extensions=extensions_of("avx512"))
BYTES = Gemm(5, 20, 64, dtype="uint8", out_dtype="int8", epilogue=("column_scale",))
INT4 = Gemm(2, 20, 64, b_constant=True, b_dtype="int4", group_size=32)


def target_of(folder, keys, **options):
    workload = "workload: {op: gemm, m: 8, n: 8, k: 8}"
    (folder / "spec.yaml").write_text(f"{workload}\ntarget: {{threads: 1, {keys}}}")
    return read_plan(folder / "spec.yaml", kind="cpu", **options).target


def exported(fork_server, folder, gemm, target=HERE):
    families = families_for("gemm", "cpu")
    space, _ = family_space(families, gemm, target, {})
    return write(fork_server, folder, Job(Setup(gemm, target, "warm"), families, space, LIMITS))


def test_stated_extensions_are_part_of_the_devices_name(tmp_path):
    assert target_of(tmp_path, "kind: cpu").name == f"cpu {HERE.model} {HERE.isa} threads=1"
    for spelling in ("none", "[]"):
        portable = target_of(tmp_path, f"extensions: {spelling}")
        assert portable.name == f"cpu {HERE.model} {HERE.isa} extensions=none threads=1"
        assert portable.extensions == ()
    every = extensions_of(HERE.isa)
    packed = target_of(tmp_path, f"extensions: {[*every[::-1]]}", needs_device=False)
    assert target_named(packed.name).extensions == packed.extensions == every


def test_extensions_that_cannot_be_used_are_refused(tmp_path, monkeypatch):
    other = next(name for name, each in EXTENSIONS.items() if each.isa != HERE.isa)
    monkeypatch.setattr(host, "extensions", lambda *_: [])
    for keys, message in [
        (f"extensions: {other}", f"{other} extends .*, and the target's level is {HERE.isa}"),
        ("extensions: [avx512_vni]", "Did you mean 'avx512_vnni'"),
        ("extensions: [none, dotprod]", "either none or some"),
        ("kind: cuda, extensions: none", "only for kind: cpu"),
        *((f"extensions: {name}", f"lacks {name}. Use none") for name in extensions_of(HERE.isa)),
    ]:
        with pytest.raises(InputError, match=f"spec.yaml:2: .*{message}"):
            target_of(tmp_path, keys)


def test_a_pool_never_mixes_extensions():
    reply = messages.reply(messages.Description(RICH, "x86_64", "boot"))
    assert (found := messages.read_reply(reply).target) == RICH
    masked, vnni = replace(RICH, extensions=()), RICH.with_extensions(["avx512_vnni"])
    assert not why_unlike(found, RICH) and not why_unlike(found, vnni)
    assert why_unlike(found, masked) == "its extensions are avx512_vnni+avx512_bf16, not none"
    assert why_unlike(masked, vnni) == "the Xeon lacks avx512_vnni"


def test_an_arm_machine_is_described_by_its_own_files():
    text = (
        "processor\t: 0\nFeatures\t: fp asimd asimdhp asimddp\nCPU part\t: 0xd0c\n\nprocessor\t: 1"
    )
    for files, extensions in [({"cpuinfo": text}, ("dotprod",)), ({}, ())]:
        found = host.describe_cpu("aarch64", bool, 1, lambda path, f=files: f.get(path.name, ""))
        assert (found.isa, found.extensions) == ("neon", extensions)


def test_a_bundles_host_needs_what_its_kernels_use_and_keeps_unlike_timings_apart(tmp_path):
    def batch(target, used=(), forgone=()):
        packed = Batch(
            Setup(GEMM, target, "warm"), LIMITS, {"{}": Packed(extensions=used)}, forgone
        )
        Contents("cpu", "0.27", {}, None, (packed,)).write(tmp_path)
        return read_contents(tmp_path).batches[0]

    assert this_machine([batch(replace(HERE, extensions=(FOREIGN,)))]) == HERE
    with pytest.raises(InputError, match=f"use {FOREIGN}, which this processor lacks"):
        this_machine([batch(HERE, used=[FOREIGN])])
    plain, apart = replace(RICH, extensions=()), RICH.with_extensions([])
    assert measured_as(batch(plain), RICH) == RICH
    assert measured_as(batch(plain, forgone=["avx512_vnni"]), plain) == plain
    assert measured_as(batch(plain, forgone=["avx512_vnni"]), RICH) == apart
    assert measured_as(batch(apart), RICH) == apart


def test_device_chooses_the_extensions_to_export_for(tmp_path):
    portable = RICH.with_extensions([])
    for target in (RICH, portable):
        store(tmp_path, confirmed(1.0), device=target.name)
    for words, target in [("", RICH), ("xeon", RICH), ("extensions=none", portable)]:
        assert device_to_export_for(tmp_path, words, lambda: RICH, "cpu", None) == target


@pytest.mark.parametrize("target", [HERE, HERE.with_extensions([])], ids=["own", "none"])
def test_an_export_of_bytes_records_what_it_needs(fork_server, tmp_path, target):
    folder = exported(fork_server, tmp_path / "out", BYTES, target)
    *inputs, expected = case(BYTES)
    c = ft.load(folder)(*inputs)
    assert (inputs[0].dtype, c.dtype) == (np.uint8, np.int8)
    np.testing.assert_allclose(c, expected.clip(-128, 127), atol=0.51)
    manifest = read_manifest(folder)
    assert manifest.kernels[0].extensions == dot_for("int8", target).extensions
    manifest.with_entries(lambda each: replace(each, extensions=(FOREIGN,))).write(folder)
    (folder / "kernel.so").unlink()  # the refusal comes before any code is opened
    with pytest.raises(ValueError, match=f"uses {FOREIGN}, which this processor lacks"):
        ft.load(folder)


def test_int4_weights_must_be_in_range(fork_server, tmp_path):
    kernel, (a, b, scale, expected) = ft.load(exported(fork_server, tmp_path, INT4)), case(INT4)
    np.testing.assert_allclose(kernel.bind(b=b)(a, scale), expected, atol=1e-4)
    b[3, 5] = 8
    for misuse in (lambda: kernel(a, b, scale), lambda: kernel.bind(b=b)):
        with pytest.raises(ValueError, match=r"b holds 8, .* -8 to 7"):
            misuse()
