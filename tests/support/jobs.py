from fusetune import host
from fusetune.job import Job
from fusetune.runners.protocol import Limits, Setup
from fusetune.spaces.union import family_space
from fusetune.workload import Gemm
from tests.support.faulty import FAULTY

GEMM = Gemm(24, 20, 32)
LIMITS = Limits(build_s=60, run_s=30)


def job_for(family=FAULTY, gemm=GEMM, cache="warm", limits=LIMITS, **pins):
    target = host.host_cpu(1)
    space, problems = family_space([family], gemm, target, pins)
    assert not problems
    return Job(Setup(gemm, target, cache), (family,), space, limits)


class Unwatched:
    def searching(self, task):
        pass

    starting = confirming = searching
