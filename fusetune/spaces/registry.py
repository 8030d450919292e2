"""Every kernel family. The first for a kind of target is its default."""

from fusetune.spaces.cpu.space import CPU
from fusetune.spaces.mma.space import MMA

FAMILIES = {family.name: family for family in (CPU, MMA)}
