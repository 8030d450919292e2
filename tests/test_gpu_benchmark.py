"""A GPU is too scarce for its benchmark's first run to be the one that finds a typing error."""

import pytest

from tests.support.commands import ROOT


@pytest.mark.slow
def test_the_gpu_benchmark_runs_from_end_to_end_on_the_stand_in(gpu_project):
    options = ["--shapes", "32x64x64", "--candidates", "1", "--rounds", "2"]
    script = [ROOT / "benchmarks/gpu_gemm.py"]
    out, err = gpu_project.finish(gpu_project.start("gpu", *options, program=script))
    assert out.startswith("cuda Stand-in (not a GPU)")
    assert out.splitlines()[-1].startswith("| geometric mean | | 1.000 |")  # one launch against one
    assert '"stages":1,"swizzle":false' in err
