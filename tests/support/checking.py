"""What a Gpu's workers run. Each fault costs a new worker, so their fork server imports this."""

from fusetune.operators import registry  # noqa: F401
from fusetune.runners import cubins  # noqa: F401
from fusetune.runners.harness import Harness


def check_twice(setup, kernel, rounds_early):
    harness = Harness(setup)
    call = harness.device.bind(kernel, harness.buffers)
    for _ in range(2):
        harness.check_call(call, ours=not rounds_early)
