"""`tune init`."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from fusetune.cli import hints
from fusetune.errors import InputError, unwritable


def write_starter(file: Path, op: str) -> None:
    starter = (resources.files("fusetune.spec") / "starters" / f"{op}.yaml").read_bytes()
    file = file / f"{op}.yaml" if file.is_dir() else file
    try:
        if not file.parent.exists():
            file.parent.mkdir(parents=True)
        with file.open("xb") as new:
            new.write(starter)
    except FileExistsError:
        raise InputError(
            f"{file} is there already. Give another name, as in: tune init my.yaml"
        ) from None
    except OSError as error:
        raise unwritable(file, error, "Give another name.") from None
    when = ", once it names your model" * (op == "graph")
    print(f"wrote {file}\nnext{when}: {hints.command('run', file, None, None)}")
