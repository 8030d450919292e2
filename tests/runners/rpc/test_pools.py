"""Servers that come, go and differ."""

import contextlib
import socket
import time
from dataclasses import replace

import pytest

from fusetune.errors import DeviceLost, InputError
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.results.history import History
from fusetune.runners.rpc import connection
from fusetune.runners.rpc.addresses import LOOPBACK, Address, Remote
from fusetune.runners.rpc.survey import survey
from fusetune.search.loop import Budget, search
from fusetune.search.resuming import start_search
from fusetune.spec.plan import read_plan
from tests.support.commands import SMALL, alive, wait_until
from tests.support.jobs import job_for


def run(fork_server, remote, trials, after_each):
    job = replace(job_for(CPU), remote=remote)
    history = History(job.space)
    with job.runner(fork_server) as runner:

        def record(rows):
            history.add(rows)
            after_each(len(history.trials), runner)

        search(runner, history, record, Budget(trials), start_search(history))
    assert [row.status for row in history.trials] == ["ok"] * trials
    assert len({row.program for row in history.trials}) == trials


@pytest.mark.slow
def test_a_server_that_is_killed_and_restarted_is_picked_up(fork_server, servers):
    server = servers.ours()

    def restart(count, runner):
        if count == 2:
            family = server.process.children(recursive=True)
            server.process.kill()
            wait_until(lambda: not alive(family), 10)
            servers.ours(port=server.address.port)

    with pytest.warns(UserWarning, match=f"Lost {server.address}"):
        run(fork_server, server.remote(), 4, restart)


@pytest.mark.parametrize("trackers", ["tracker", "stock_tracker"])
@pytest.mark.slow
def test_servers_join_and_freeze_during_a_run(fork_server, servers, monkeypatch, trackers):
    monkeypatch.setattr(connection, "SILENCE_S", 3)
    monkeypatch.setitem(connection.Connection._call_or_lose.__kwdefaults__, "limit_s", 5)
    tracker = getattr(servers, trackers)()
    first = servers.ours(tracker, "pool")
    tracker.wait_for("pool", 1)

    def change(count, runner):
        if count == 1:
            alone = runner.slots
            (servers.stock if trackers == "tracker" else servers.ours)(tracker, "pool")
            wait_until(lambda: runner.slots > alone)
            first.process.suspend()

    with pytest.warns(UserWarning, match=f"Lost {first.address}: it doesn't answer"):
        run(fork_server, tracker.remote("pool"), 8, change)


@pytest.mark.slow
def test_unlike_devices_under_one_key_are_never_mixed(fork_server, servers, stand_in, project):
    tracker = servers.tracker()
    for capability in ("80", "90"):
        gpu = {**stand_in, "STAND_IN_CAPABILITY": capability}
        servers.ours(tracker, "gpu", **gpu, STAND_IN_BUILDS=str(fork_server.scratch))
    tracker.wait_for("gpu", 2)
    runner = f"runner: {{tracker: '{tracker.address}', key: gpu, device: sm_90}}"
    project.write(f"workload: {{op: elementwise, fn: add, n: 64}}\n{runner}")
    (job,) = read_plan(project.folder / "spec.yaml", fork_server=fork_server).jobs
    assert job.identity.device.endswith("sm_90")
    with (
        pytest.warns(UserWarning, match="left out of this run: its device is .* sm_80") as heard,
        job.runner(fork_server) as runner,
    ):
        assert runner.measure(runner.build(job.space.default).result()).error is None
        wait_until(lambda: len(heard))
        assert runner.slots == 2  # one device, and one in line

    with pytest.raises(DeviceLost, match=r"no server with that key\. Did you mean 'gpu'"):
        survey(tracker.remote("gpus"), "auto", None, "", fork_server)
    with pytest.raises(InputError, match=r"runner\.device is A100"):
        survey(tracker.remote("gpu"), "auto", None, "A100", fork_server)


@pytest.mark.slow
def test_with_no_device_left_the_run_exits_1_with_all_saved(servers, project):
    server = servers.ours()
    project.write(f"{SMALL}runner: {{port: {server.address.port}, reconnect_timeout: 1s}}")
    process = project.start("run", "spec.yaml")
    project.wait_for_trials(2)
    server.kill()
    out, err = project.finish(process, status=1)
    assert "No device is left" in err
    assert "best so far" in out
    assert len(rows := project.results()) >= 2
    assert set(rows.status) == {"ok"}
    assert not [*project.scratch.iterdir()]


@pytest.mark.parametrize(("tracked", "cause"), [(False, "nothing listens"), (True, "no tracker")])
@pytest.mark.slow
def test_a_closed_port_is_named_soon(fork_server, tracked, cause):
    with contextlib.closing(socket.socket()) as unused:
        unused.bind((LOOPBACK, 0))
        remote, start = Remote(Address(*unused.getsockname()), tracked, "k"), time.monotonic()
        with pytest.raises(DeviceLost, match=f"{remote.address}: {cause}"):
            survey(remote, "auto", None, "", fork_server)
    assert time.monotonic() - start < remote.wait_s


@pytest.mark.parametrize("command", ["serve", "tracker"])
def test_any_other_address_comes_with_a_warning(project, command):
    # Set aside for documentation, so no machine has it, and nothing is bound.
    _, err = project.tune(command, "--host", "192.0.2.1", status=2)
    assert "Whoever reaches the port can run code" in err
    assert "Can't listen on 192.0.2.1" in err


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        ("{tracker: 'localhost:9190'}", "runner.key is missing"),
        ("{tracker: localhost, key: a}", "Give HOST:PORT"),
        ("{tracker: 'localhost:1', key: a, port: 2}", "both a tracker and a server"),
        ("{host: 'localhost:9090'}", "a name or an address alone"),
        ("{port: 70000}", "from 1 to 65535"),
        ("{kind: local, port: 9090}", "port is only for kind: rpc"),
    ],
)
def test_a_bad_runner_is_refused_before_any_connection(project, runner, message):
    project.write(f"{SMALL}runner: {runner}")
    with pytest.raises(InputError, match=f"spec.yaml:3: .*{message}"):
        read_plan(project.folder / "spec.yaml")
