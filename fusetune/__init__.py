"""fusetune: an autotuner on Apache TVM. The names in `__all__` are its whole public interface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusetune.export.kernel import load
    from fusetune.results.parts import load_results
    from fusetune.spaces.mma.public import mma_schedule

__all__ = ["load", "load_results", "mma_schedule"]

# Each is imported on first use, so that `import fusetune` loads neither TVM nor pandas.
_HOMES = {
    "load": "fusetune.export.kernel",
    "load_results": "fusetune.results.parts",
    "mma_schedule": "fusetune.spaces.mma.public",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusetune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
