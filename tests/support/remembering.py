"""Keep what is slow to make, and the same each time, for all processes of one run of pytest."""

import hashlib
import os
import pickle
from functools import cache, partial
from pathlib import Path


def remembered(key, make):
    if not (folder := os.environ.get("COMPILED_FOLDER")):
        return make()
    path = Path(folder, hashlib.sha256(repr(key).encode()).hexdigest())
    if path.exists():
        return pickle.loads(path.read_bytes())
    made, draft = make(), path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(made))
    draft.replace(path)
    return made


def remember(module, name):
    """For a function whose result depends only on its arguments, before others import it."""
    function = getattr(module, name)
    setattr(
        module, name, cache(lambda *given: remembered((name, given), partial(function, *given)))
    )
