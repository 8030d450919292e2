"""The families that convolve on CUDA."""

from __future__ import annotations

from fusetune.operators.conv.cuda.depthwise import CONV_DEPTHWISE
from fusetune.operators.conv.cuda.implicit import CONV_MMA, CONV_SIMT, CONV_WGMMA
from fusetune.spaces.family import Family

CUDA_FAMILIES: tuple[Family, ...] = (CONV_WGMMA, CONV_MMA, CONV_DEPTHWISE, CONV_SIMT)
