"""The families that compute attention on CUDA."""

from __future__ import annotations

from fusetune.spaces.family import Family

ATTENTION_CUDA_FAMILIES: tuple[Family, ...] = ()
