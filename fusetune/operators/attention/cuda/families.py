"""The families that compute attention on CUDA."""

from __future__ import annotations

from fusetune.operators.attention.cuda.mma import FLASH
from fusetune.operators.attention.cuda.simt import FLASH_SIMT
from fusetune.spaces.family import Family

ATTENTION_CUDA_FAMILIES: tuple[Family, ...] = (FLASH, FLASH_SIMT)
