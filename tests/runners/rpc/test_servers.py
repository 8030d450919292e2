"""One server, ours or TVM's own, does what the local runner does."""

import contextlib
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tvm.rpc

import fusetune as ft
from fusetune.devices import host
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners.protocol import Limits
from fusetune.runners.rpc import messages
from fusetune.runners.rpc.addresses import LOOPBACK, Address, Remote
from fusetune.runners.rpc.survey import survey
from fusetune.spec.plan import read_plan
from tests.support import templates
from tests.support.commands import ROOT, SMALL
from tests.support.jobs import job_for

either_make = pytest.mark.parametrize("make", ["ours", "stock"])
FAULTS = {
    "corner": ("wrong", "1 of 480 outputs are wrong: c[23, 19]"),
    "no_output": ("wrong", "480 of 480"),
    "overrun": ("wrong", "past the end"),
    "clobber": ("wrong", "changes its input a"),
    "segfault": ("crash", "SIGSEGV"),
    "hang": ("timeout", "runner.timeout"),
    "build_error": ("build_error", "planted"),
}


def build(runner, fault="none", passes=1):
    return runner.build({"family": "faulty", "fault": fault, "passes": passes}).result()


@either_make
def test_the_device_is_described_as_its_own_machine_would(fork_server, lasting, make):
    (found,) = survey(lasting[make].remote(), "auto", None, "", fork_server)
    assert (found.target, found.stock) == (host.host_cpu(), make == "stock")


@either_make
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_each_fault_costs_one_trial_and_the_server_goes_on(fork_server, lasting, make):
    job = replace(job_for(limits=Limits(60, 1)), remote=lasting[make].remote())
    with job.runner(fork_server) as runner:
        sound = build(runner)
        for fault, (status, message) in FAULTS.items():
            failed = runner.submit(build(runner, fault), sound, None).result()
            assert (failed.status, failed.time_ms) == (status, None)
            assert message in failed.error
            assert runner.measure(sound).time_ms > 0
        rows = runner.compare([build(runner, "segfault"), sound], seconds=0.05)
    expected = [("confirm", "crash"), ("confirm", "ok"), *[("baseline", "ok")] * (make == "ours")]
    assert [(row.role, row.status) for row in rows] == expected


@either_make
@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_packed_narrow_gemm_passes(fork_server, lasting, make, cache):
    gemm = Gemm(9, 33, 17, dtype="bfloat16", b_constant=True, epilogue=("bias", "gelu"))
    job = replace(job_for(CPU, gemm, cache), remote=lasting[make].remote())
    with job.runner(fork_server) as runner:
        assert runner.measure(runner.build(job.space.default).result()).error is None


@pytest.mark.slow
def test_waiting_is_not_running(fork_server, lasting):
    job = replace(job_for(limits=Limits(60, 1)), remote=lasting["ours"].remote())

    def measure(candidate):
        with job.runner(fork_server) as runner:
            return runner.measure(candidate)

    with job.runner(fork_server) as builder, ThreadPoolExecutor(8) as clients:
        rows = [*clients.map(measure, [build(builder, "sleep", 50)] * 8)]
    assert sum(row.samples * row.time_ms for row in rows) > 1000  # so the last waited that long
    assert all(row.ok for row in rows)


@contextlib.contextmanager
def counting_relay(server):
    """Gives its address, and a list of the sizes of what it has passed on to the server."""
    sent = []

    def pump(source, sink, sizes):
        with contextlib.suppress(OSError):
            while part := source.recv(2**20):
                sizes.append(len(part))
                sink.sendall(part)
            sink.shutdown(socket.SHUT_WR)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(server) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(far, near, []), daemon=True).start()
            pump(near, far, sent)

    with socket.create_server((LOOPBACK, 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield Address(*listener.getsockname()), sent


@either_make
def test_a_templates_inputs_are_sent_once(fork_server, lasting, make, project):
    templates.write_spec(project)
    source = project.folder / "kernels/axpy.py"
    updating = ', updates=["y"]'
    text = source.read_text().replace("1001", "100001").replace(updating, "")
    text = text.replace("y[v] = y[v] + T.float32(scale) * x[v]", "").replace("y + SCALE * x, ", "")
    source.write_text(text)
    (job,) = read_plan(project.folder / "spec.yaml", fork_server=fork_server).jobs
    with (
        counting_relay(lasting[make].address) as (address, sent),
        replace(job, remote=Remote(address)).runner(fork_server) as runner,
    ):
        totals = []
        for width in (32, 64, 96, 128):
            assert runner.measure(runner.build({"fault": "none", "width": width}).result()).ok
            totals.append(sum(sent))
    input_bytes = 4 * 100001
    assert totals[0] > 2 * input_bytes
    assert totals[-1] - totals[0] < input_bytes


@either_make
def test_a_model_is_checked_and_profiled(fork_server, lasting, make, project):
    spec = (ROOT / "examples/two_matmuls.yaml").read_text()
    project.write(spec.replace("two_matmuls.py", str(ROOT / "examples/two_matmuls.py")))
    (job,) = read_plan(project.folder / "spec.yaml", kind="cpu", fork_server=fork_server).jobs
    with replace(job, remote=lasting[make].remote()).runner(fork_server) as runner:
        model = runner.build(job.space.default).result()
        assert runner.measure(model).error is None
        (times_ms,) = runner.profile([model], 0.01)
    assert times_ms.shape[1] == model.outcome.model.steps
    assert (times_ms > 0).all()


@pytest.mark.slow
def test_a_run_and_an_export_through_the_command(lasting, project):
    runner = f"runner: {{kind: rpc, host: 127.0.0.1, port: {lasting['ours'].address.port}}}"
    project.write(f"workload: {{op: elementwise, fn: add, n: 1001}}\n{runner}")
    (summary,) = project.json("run", "spec.yaml", "--trials", "3")
    assert (summary["device"], summary["trials"]) == (host.host_cpu().name, 3)
    assert summary["baseline"]["library"] == "numpy"
    project.tune("export", "spec.yaml", "--out", "out")
    a, b = np.random.default_rng(0).standard_normal((2, 1001), "float32")
    assert np.array_equal(ft.load(project.folder / "out")(a, b), a + b)


@either_make
def test_a_gpu(fork_server, servers, make, stand_in, project):
    server = getattr(servers, make)(**stand_in, STAND_IN_BUILDS=str(fork_server.scratch))
    runner = f"runner: {{port: {server.address.port}}}"
    project.write(f"workload: {{op: gemm, m: 24, n: 40, k: 32, dtype: float32}}\n{runner}")
    (job,) = read_plan(project.folder / "spec.yaml", fork_server=fork_server).jobs
    assert job.identity.device == "cuda Stand-in (not a GPU) sm_90"
    assert job.setup.target.multiprocessors == 4
    assert job.identity.timing == {"ours": "cold-graph", "stock": "cold"}[make]
    with job.runner(fork_server) as runner:
        assert runner.measure(runner.build(job.space.default).result()).error is None


def test_tvms_own_client_reaches_a_gpu_whose_libcudart_is_in_a_wheel(servers, only_wheels):
    packages = f"{only_wheels['STAND_IN_FOLDER']}:{ROOT}"
    address = tuple(servers.ours(**only_wheels, PYTHONPATH=packages).address)
    assert tvm.rpc.connect(*address).cuda().compute_version == "9.0"


@pytest.mark.slow
def test_tvms_own_client_can_use_our_server_and_crash_in_it(fork_server, lasting, project):
    with job_for().runner(fork_server) as runner:
        sound, crashing = build(runner), build(runner, "segfault")
        code = f"""
import numpy as np, tvm, tvm.rpc
def run(library):
    session = tvm.rpc.connect(*{tuple(lasting["ours"].address)})
    session.upload(library)
    shapes = (24, 32), (32, 20), (24, 20)
    arrays = [tvm.runtime.tensor(np.ones(shape, "float32"), session.cpu()) for shape in shapes]
    session.load_module("kernel.so")["gemm"](*arrays)
    return arrays[2].numpy().mean()
try:
    run({str(crashing.outcome.path)!r})
except RuntimeError:
    print(run({str(sound.outcome.path)!r}))
"""
        assert project.script("client.py", code)[0].strip() == "32.0"


@pytest.mark.slow
def test_a_server_logs_its_clients_and_their_trials(project):
    server = project.start("serve", "--port", "0", CUDA_VISIBLE_DEVICES="")
    try:
        port = server.stdout.readline().rpartition(":")[2].strip()
        project.write(SMALL + f"runner: {{kind: rpc, host: 127.0.0.1, port: {port}}}")
        project.tune("run", "spec.yaml", "--trials", "2")
    finally:
        server.terminate()
    _, log = project.finish(server)
    for event in ("connected, to measure gemm m=24", "trial 2: ", "confirmed 2 finalists"):
        assert re.search(rf"127.0.0.1:\d+ {event}", log)


def test_a_server_of_another_release_says_so(project, servers):
    server = servers.of_protocol(messages.VERSION + 1)
    project.write(SMALL + f"runner: {{kind: rpc, port: {server.address.port}}}")
    _, err = project.tune("run", "spec.yaml", status=2)
    assert "runs another release of fusetune" in err
    assert "Install the same on both" in err
