"""The messages between a run and `tune serve`, which travel within a TVM session.

Requests are pickles, since a server runs whatever it is sent anyway. Replies are JSON, so that a
server can't run code on its client.
"""

from __future__ import annotations

import io
import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fusetune.devices.target import TARGETS, Target
from fusetune.errors import CandidateError, DeviceLost, InputError, Status
from fusetune.results.record import Measurement

# Raise VERSION when a request or a reply changes, or a class that one holds.
FUNCTION, VERSION = "fusetune.call", 6
_STAMPED_BY_THE_RUN = ("run_id", "measurement_id", "created_at")


@dataclass(frozen=True)
class Description:
    """A server's device, and the machine that it is in."""

    target: Target
    machine: str
    boot_id: str
    stock: bool = False


def request(method: str, *arguments: Any) -> bytes:
    """Encode a call. A PurePosixPath among the arguments names a file uploaded to the session."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return str(value) if type(value) is PurePosixPath else None

    Pickler(stream := io.BytesIO(), protocol=5).dump((method, arguments))
    return bytes([VERSION]) + stream.getvalue()


def read_request(raw: bytes, folder: Path) -> tuple[str, tuple[Any, ...]]:
    """Decode a call, resolving the names of uploaded files within `folder`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Path:
            return folder / name

    if raw[0] != VERSION:
        raise InputError(
            f"the server runs another release of fusetune: it speaks protocol {VERSION}, and the "
            f"run speaks {raw[0]}. Install the same on both."
        )
    return Unpickler(io.BytesIO(raw[1:])).load()


def reply(result: Any) -> str:
    return json.dumps({"result": result}, default=_to_json)


def refusal(error: Exception) -> str:
    """Encode an error as a reply."""
    return json.dumps({"refusal": str(error), "is_input": isinstance(error, InputError)})


def read_reply(text: str) -> Any:
    """Decode a reply and return its result, or raise the error that it holds."""
    content = json.loads(text, object_hook=_from_json)
    if "refusal" in content:
        raise (InputError if content["is_input"] else DeviceLost)(content["refusal"])
    return content["result"]


def _to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, Measurement):
        return {"row": {k: v for k, v in asdict(value).items() if k not in _STAMPED_BY_THE_RUN}}
    if isinstance(value, CandidateError):
        return {"failure": [value.status, value.message]}
    if isinstance(value, Description):
        return {"device": [value.target.kind, asdict(value.target), value.machine, value.boot_id]}
    return {"times": value.tolist()}


def _from_json(fields: dict[str, Any]) -> Any:
    match fields:
        case {"row": row}:
            return Measurement(**row)
        case {"failure": [status, message]}:
            return CandidateError(Status(status), message)
        case {"device": [kind, target, machine, boot_id]}:
            return Description(TARGETS[kind](**target), machine, boot_id)
        case {"times": times}:
            return np.array(times)
    return fields
