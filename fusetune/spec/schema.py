"""Generate the spec's JSON Schema, which gives each key and value in its usual spelling."""

from __future__ import annotations

import json
from typing import Any

from fusetune.operators.registry import FAMILIES
from fusetune.operators.registry import WORKLOADS as OPERATORS
from fusetune.spec.sections import SECTIONS, WORKLOADS, Section
from fusetune.spec.sizes import RANGE_SCHEMA


def schema_text() -> str:
    sections = {name: _of_section(model) for name, model in SECTIONS.items()}
    for name, section in sections.items():
        if kind := section["properties"].get("kind"):  # a bare kind may replace the section
            sections[name] = {"anyOf": [kind, section]}
    by_op = [
        {
            "if": {"properties": {"op": {"const": op}}, "required": ["op"]},
            "then": _with_ranges(op, _of_section(model)),
        }
        for op, model in WORKLOADS.items()
    ]
    workload = {
        "type": "object",
        "required": ["op"],
        "properties": {"op": {"enum": [*WORKLOADS]}},
        "allOf": by_op,
    }
    one = {"$ref": "#/definitions/workload"}
    entry = {"allOf": [one, {"properties": {"op": {"enum": [*OPERATORS]}}}]}
    family = {"enum": [name for name, each in FAMILIES.items() if each.operator in WORKLOADS]}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A fusetune spec",
        "type": "object",
        "required": ["workload"],
        "additionalProperties": False,
        "properties": {
            "$schema": {"type": "string"},
            "workload": {
                "description": "What is computed: one workload, or a list of built-in operators.",
                "if": {"type": "array"},
                "then": {"minItems": 1, "items": entry},
                "else": one,
            },
            **sections,
            "space": {
                "description": "A value, or a list of choices, for knobs that `tune check` lists.",
                "type": "object",
                "properties": {"family": {"anyOf": [family, {"type": "array", "items": family}]}},
            },
            "results": {"description": "A folder, relative to the spec.", "type": "string"},
        },
        "definitions": {"workload": workload},
    }
    return json.dumps(schema, indent=1) + "\n"


def _with_ranges(op: str, section: dict[str, Any]) -> dict[str, Any]:
    """Let each of an operator's sizes that may vary be a range, or be given under `sizes`."""
    for name in (
        (n for n, key in OPERATORS[op].keys.items() if key.may_vary) if op in OPERATORS else ()
    ):
        key = section["properties"][name]
        about = {word: key.pop(word) for word in ("default", "description") if word in key}
        section["properties"][name] = {"anyOf": [key, RANGE_SCHEMA], **about}
        if name in section["required"]:
            section["required"].remove(name)
            either = {"anyOf": [{"required": [name]}, {"required": ["sizes"]}]}
            section.setdefault("allOf", []).append(either)
    return section


def _of_section(model: type[Section]) -> dict[str, Any]:
    """Return a section's schema, without pydantic's titles or the null of optional keys."""
    schema = model.model_json_schema()
    for name, key in schema["properties"].items():
        key.pop("title", None)
        if "default" in key and key["default"] is None:  # an optional key needn't offer null
            del key["default"]
            *kinds, _ = key.pop("anyOf")
            key |= {"anyOf": kinds} if kinds[1:] else kinds[0]
        schema["properties"][name] = dict(sorted(key.items()))
    del schema["title"]
    return schema
