"""The families that convolve on CUDA."""

from __future__ import annotations

from fusetune.spaces.family import Family

CUDA_FAMILIES: tuple[Family, ...] = ()
