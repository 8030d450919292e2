"""Run a bundle on its host. Nothing here may need more than numpy, pyarrow and what it carries."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusetune import formatting
from fusetune.devices.target import Target
from fusetune.errors import FusetuneError, say
from fusetune.parsing import parse_seconds
from fusetune.results.failures import RepeatedFailures, commonest_failure
from fusetune.results.history import History
from fusetune.results.notes import COMMAND
from fusetune.results.record import Identity, Role
from fusetune.runners.builder import Builder, local_width
from fusetune.runners.bundle.contents import KNOWN_FOLDER, Contents, read_contents
from fusetune.runners.bundle.suitability import measured_as, this_machine, unbuildable
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Recipe
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.spaces.space import Config, Space, config_json, parse_config
from fusetune.tuning.session import Session, Settings, open_session
from fusetune.tuning.tasks import Task

_PROGRESS_EVERY_S = 5.0
_CLOSING_S = 1.0  # taken off the time limit, for unpacking and for merging the results


class OutOfTime(KeyboardInterrupt):
    """Raised when the time limit is reached, to interrupt whatever is under way."""


@dataclass(frozen=True)
class _ListedSpace(Space):
    """A space of only the configs that were packed."""

    listed: frozenset[str] = frozenset()

    def adopt(self, config: Config) -> Config | None:
        return config if config_json(config) in self.listed else None


class _InOrder:
    """A proposer that gives the packed configs in their packed order."""

    def __init__(self, configs: Iterable[str]) -> None:
        self._configs = map(parse_config, configs)

    def ask(self, count: int) -> list[Config]:
        return list(itertools.islice(self._configs, count))

    def tell(self, config: Config, cost: float | None) -> None:
        """Do nothing, since the order was fixed when the bundle was packed."""

    def expected_gain(self) -> float:
        return math.inf  # there is no model here to rule any out

    def predicted_cost(self, config: Config) -> float | None:
        return None


@dataclass
class _Progress:
    """A watcher that prints one workload's progress as plain lines."""

    workload: str
    history: History
    listed: frozenset[str]
    printed_at: float = field(default=-math.inf)
    failures: RepeatedFailures = field(default_factory=RepeatedFailures)

    def starting(self, task: Task) -> None:
        """Do nothing, since the first trial's line names the workload."""

    def searching(self, task: Task) -> None:
        self.failures.notice(task.history.rows[-1])
        if time.monotonic() - self.printed_at >= _PROGRESS_EVERY_S:
            self.printed_at = time.monotonic()
            say(self.line())

    def confirming(self, task: Task) -> None:
        say(f"{self.workload}: confirming the finalists")

    def line(self) -> str:
        history = self.history
        done = len(self.listed & {row.config for row in history.trials})
        parts = [
            f"{self.workload}: {done}/{len(self.listed)} measured",
            f"failed: {formatting.counts(history.failures()) or 'none'}",
        ]
        if (best := history.winner()) and best.time_ms:
            parts.append(f"best {formatting.milliseconds(best.time_ms)}")
            baseline = history.baseline(best.run_id) if best.role == Role.CONFIRM else None
            if baseline and baseline.time_ms:
                library = parse_config(baseline.config)["library"]
                parts.append(f"{baseline.time_ms / best.time_ms:.2f}× {library}")
        return " | ".join(parts)


def run_bundle(archive: str, root: str) -> int:
    """Check and time the candidates of the bundle unpacked at `root`. Return the exit status."""
    started = time.monotonic()
    contents = read_contents(Path(root))
    options = _options(archive, contents)
    deadline = started + (options.time_limit or math.inf) - _CLOSING_S
    begun: list[_Progress] = []
    status = 0
    try:
        target = this_machine(contents.batches)
        names = dict.fromkeys(measured_as(batch, target).name for batch in contents.batches)
        say(f"device: {', and '.join(names)}")
        settings = Settings(
            options.results,
            retry_failed=options.retry_failed,
            also_stored=[Path(root, KNOWN_FOLDER)],
        )
        note = {COMMAND: shlex.join(["python", archive, *sys.argv[1:]])}
        with (
            contextlib.closing(ForkServer("fusetune.runners.bundle.candidates")) as fork_server,
            contextlib.ExitStack() as stack,  # closes the store, once the alarm is off
            alarm_at(deadline),
        ):
            session = stack.enter_context(open_session(settings, note, target.kind))
            for index in range(len(contents.batches)):
                now = time.monotonic()
                budget = Budget(deadline=now + (deadline - now) / (len(contents.batches) - index))
                _run_batch(Path(root), contents, index, target, fork_server, session, budget, begun)
    except OutOfTime:
        say("The time limit is up. The same command carries on from here.")
    except KeyboardInterrupt:
        say("Interrupted. The same command carries on from here.")
        status = 130
    except FusetuneError as error:
        say(error)
        status = error.exit_status
    for progress in begun:
        print(progress.line())
        if status == 0 and progress.history.trials and not progress.history.winner():
            say(f"No correct candidate. {commonest_failure(progress.history)}")
            status = 1
    if begun:
        print(f"next, where it was packed: tune bundle import {shlex.quote(str(options.results))}")
    return status


def _options(archive: str, contents: Contents) -> argparse.Namespace:
    def seconds(typed: str) -> float:
        try:
            return parse_seconds(typed)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    parser = argparse.ArgumentParser(
        f"python {archive}", description="Check and time this bundle's kernels."
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(f"{Path(archive).stem}-results"),
        metavar="DIR",
        help="where measurements are written, and resumed from (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=seconds,
        default=contents.seconds,
        metavar="TIME",
        help="such as 90s or 10m",
    )
    parser.add_argument(
        "--retry-failed", action="store_true", help="measure the stored failures again"
    )
    return parser.parse_args()


@contextlib.contextmanager
def alarm_at(deadline: float) -> Iterator[None]:
    """Raise OutOfTime at the deadline. The search ends sooner, unless a build or kernel hangs."""

    def ring(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, ring)
    if deadline < math.inf:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.01))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _run_batch(
    root: Path,
    contents: Contents,
    index: int,
    target: Target,
    fork_server: ForkServer,
    session: Session,
    budget: Budget,
    begun: list[_Progress],
) -> None:
    """Measure one workload's packed candidates, and add its progress to `begun`."""
    batch = contents.batches[index]
    target = measured_as(batch, target)
    if left_out := unbuildable(batch, target):  # no config's fault, so nothing is recorded of them
        say(f"Left out {len(left_out)} candidates that need CUDA's headers. Set CUDA_HOME.")
    setup, listed = replace(batch.setup, target=target), frozenset(batch.candidates) - left_out
    identity = Identity(
        setup.workload.name,
        target.name,
        setup.timing,
        contents.tvm_version,
        contents.family_versions,
    )
    recipe = Recipe("fusetune.runners.bundle.candidates:unpack", (root, index, target))
    builder = Builder(fork_server, recipe, batch.limits.build_s, local_width(target))
    runner = contextlib.closing(LocalRunner(fork_server, builder, setup, batch.limits.run_s))
    task = session.task(_ListedSpace((), listed=listed), identity, lambda: runner)
    untried = listed - {row.config for row in task.history.trials}
    task.start_proposer = lambda: _InOrder(each for each in batch.candidates if each in untried)
    begun.append(progress := _Progress(setup.workload.name, task.history, listed))
    session.tune([task], budget, lambda *_: contextlib.nullcontext(progress))
