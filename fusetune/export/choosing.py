"""Choose among an export's kernels: by an entry's name, or by the caller's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusetune.arrays import Argument
from fusetune.errors import InputError, suggest
from fusetune.export.arrays import check_type, has_type
from fusetune.export.manifest import shortest_key
from fusetune.export.shapes import Misfit, Shapes
from fusetune.export.variant import Variant

Offer = tuple[Variant, Mapping[str, Any]]
"""A variant, and the caller's arrays by the names that this variant has for them."""

_MOST_LISTED = 8


def named(variants: Sequence[Variant], key: object) -> list[Variant]:
    """Return the variants that have this key, or raise an error that lists the keys."""
    if found := [each for each in variants if key in each.entry.keys]:
        return found
    raise InputError(
        f"This export has no kernel {key!r}. {suggest(str(key), usual_keys(variants))}"
    )


def usual_keys(variants: Sequence[Variant]) -> list[str]:
    """Return the spec's names for the variants, or the workload's name where it gave none."""
    return [*dict.fromkeys(k for v in variants for k in v.entry.names or [v.entry.workload])]


def given_inputs(offer: Offer) -> list[Argument]:
    """Return those of the variant's inputs that the caller has given an array for."""
    variant, arrays = offer
    return [each for each in variant.entry.inputs if each.name in arrays]


def shapes_of(arrays: Mapping[str, Any]) -> Shapes:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def of_right_shapes(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers whose variants take the arrays' shapes. Raise if there are none."""
    found, reasons = [], list[str]()
    for variant, arrays in offers:
        try:
            variant.point_of(shapes_of(arrays))
            found.append((variant, arrays))
        except Misfit as misfit:
            reasons += misfit.args
    if found:
        return found
    if reasons:
        raise InputError(f"Wrong size: {' Or: '.join([*dict.fromkeys(reasons)][:_MOST_LISTED])}")
    given = ", ".join(f"{name} {shape}" for name, shape in shapes_of(offers[0][1]).items())
    shapes = (", ".join(f"{a.name} {a.shape}" for a in given_inputs(each)) for each in offers)
    expected = "; or ".join(dict.fromkeys(shapes))
    raise InputError(f"Wrong shape: got {given}. This kernel takes {expected}.")


def of_right_types(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers whose variants take the arrays' types. Raise if there are none."""
    if found := [o for o in offers if all(has_type(a, o[1][a.name]) for a in given_inputs(o))]:
        return found
    arrays = offers[0][1]
    types = [", ".join(f"{a.name} {a.dtype}" for a in given_inputs(each)) for each in offers]
    for argument in given_inputs(offers[0]) if len(set(types)) == 1 else ():
        check_type(argument, arrays[argument.name])
    given = ", ".join(f"{name} {array.dtype}" for name, array in arrays.items())
    expected = "; or ".join(dict.fromkeys(types))
    raise InputError(f"Wrong type: got {given}. This kernel takes {expected}.")


def the_only(offers: Sequence[Offer]) -> Offer:
    """Return the one offer of the right types, among several of the right shapes."""
    first, *others = fitting = of_right_types(offers)
    if not others:
        return first
    entries = [variant.entry for variant, _ in fitting]
    keys = [f"kernel[{shortest_key(each, entries) or each.workload!r}]" for each in entries]
    more = ", and others" if len(keys) > _MOST_LISTED else ""
    raise InputError(
        f"{len(keys)} kernels of this export take arrays of these shapes and types. "
        f"Choose one: {', '.join(keys[:_MOST_LISTED])}{more}."
    )
