from fusetune.devices import host
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners.protocol import Limits, Setup
from fusetune.spaces.union import family_space
from fusetune.tuning.job import Job
from tests.support.faulty import FAULTY

GEMM = Gemm(24, 20, 32)
LIMITS = Limits(build_s=60, run_s=30)


def job_for(family=FAULTY, gemm=GEMM, cache="warm", limits=LIMITS, target=None, **pins):
    target = target or host.host_cpu(1)
    space, problems = family_space([family], gemm, target, pins)
    assert not problems
    return Job(Setup(gemm, target, cache), (family,), space, limits)


class Unwatched:
    def searching(self, task):
        pass

    starting = confirming = searching
