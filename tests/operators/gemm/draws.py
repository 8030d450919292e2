"""Seeded draws of GEMMs with every key."""

from dataclasses import replace

from fusetune.operators.gemm.workload import EPILOGUES, INTEGER_EPILOGUES
from tests.support.cases import random_gemm


def any_gemm(rng, m, n, k):
    gemm = random_gemm(rng, m, n, k)
    known = INTEGER_EPILOGUES if gemm.dtype == "int8" else EPILOGUES
    steps = tuple(rng.sample(known, rng.choice([0, 1, 2, 3])))
    scale = rng.choice([0.125, -3.3, 1e-5, 1000.0]) if "scale" in steps else 1.0
    return replace(gemm, epilogue=steps, scale=scale, a_transposed=rng.random() < 0.4)
