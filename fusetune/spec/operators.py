"""Make the jobs for a spec's built-in operators, such as `op: gemm`: one for each workload."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from fusetune.devices.target import Target
from fusetune.errors import suggest
from fusetune.export.manifest import titled
from fusetune.formatting import show
from fusetune.operators.registry import FAMILIES, families_for
from fusetune.parsing import usual_key, usual_name
from fusetune.spaces.family import FAMILY, Family
from fusetune.spaces.union import family_space
from fusetune.spec.document import Document, Place
from fusetune.spec.entries import Entry, is_within_limit, joined
from fusetune.spec.jobs import make_job, memory_shortfall, read_pins
from fusetune.spec.ranged_jobs import ranged_operator_job
from fusetune.spec.sections import RunnerSection, label_of
from fusetune.tuning.job import Job
from fusetune.workloads.ranges import Ranges
from fusetune.workloads.workload import Workload

_ONE_ENTRY = "kernel."  # as in a model, `kernel.NAME` holds the pins of the entries that it matches


@dataclass
class _Wanted:
    """A workload that the spec asks for, once or in several entries, and the pins that it gets."""

    workload: Workload  # at its first point, if its sizes vary
    ranged: Workload  # with those left open
    ranges: Ranges | None
    names: list[str] = field(default_factory=list)
    entries: set[int] = field(default_factory=set)
    families: Sequence[Family] = ()
    pins: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)  # of the pins that are for it alone
    pinned_for: dict[str, tuple[set[str], Any]] = field(default_factory=dict)  # names, and value


def operator_jobs(
    document: Document, entries: Sequence[Entry], target: Target | None, runner: RunnerSection
) -> list[Job]:
    """Make a job for each distinct workload, and record any errors in the document."""
    is_list = isinstance(document.data.get("workload"), list)
    if not entries:
        return []
    for entry in entries if is_list and target else ():
        if target and not families_for(entry.kind.op, target.kind):
            message = f"op: {entry.kind.op} has no kernels for target: {target.kind}."
            document.report(entry.place, f"{message} Remove the entry, or use another target.")
    families, pins = read_families(document, {entry.kind.op for entry in entries}, target)
    if not (target and families and is_within_limit(document, entries)):
        return []
    errors_before = len(document.errors)
    wanted = _wanted(document, entries, target, runner)
    if is_list and (
        len(document.errors) > errors_before
        or len(entries) < len(document.data["workload"])
        or not all(e.values is not None and families_for(e.kind.op, target.kind) for e in entries)
    ):
        return []  # a pin may be for the entry that has the error
    own_pins = {key: pins.pop(key) for key in list(pins) if key.startswith(_ONE_ENTRY)}
    for each in wanted:
        each.families = [family for family in families if family.operator == each.workload.op]
    for key, knobs in own_pins.items() if wanted else ():
        _pin_entries(document, wanted, key, knobs, target)
    if is_list:
        _share_pins(document, wanted, families, pins, target)
    jobs = []
    for each in wanted:
        workload, every_pin = each.workload, each.pins if is_list else pins | each.pins
        space, problems = family_space(each.families, workload, target, every_pin)
        which = f" (In {titled(each.names, workload.name)}.)" if len(wanted) > 1 else ""
        for problem in problems:
            place = each.places.get(problem.key, ("space", problem.key))
            document.report(place, problem.message + which)
        job = make_job(workload, target, families_for(workload.op, target.kind), space, runner)
        if each.ranges:
            job = ranged_operator_job(job, each.ranged, each.ranges, every_pin, runner)
        jobs.append(replace(job, names=tuple(each.names), entries=tuple(sorted(each.entries))))
    return jobs


def read_families(
    document: Document, operators: Collection[str], target: Target | None
) -> tuple[list[Family], dict[str, Any]]:
    """Return the families of these operators that the spec allows, and the spec's other pins."""
    pins = read_pins(document)
    known = {name: each for name, each in FAMILIES.items() if each.operator in operators}
    fitting = [name for name, each in known.items() if not target or target.kind in each.targets]
    if target and not fitting and not isinstance(document.data.get("workload"), list):
        message = f"op: {min(operators)} has no kernels for target: {target.kind}. Use another."
        document.report(["target"], message)
    named = pins.pop(FAMILY, fitting)
    names = [
        *map(usual_name, named if isinstance(named, list) and (named or not fitting) else [named])
    ]
    for name in (name for name in names if name not in fitting):
        message = f"there is no family '{name}'. {suggest(name, known)}"
        if len(known) == 1:
            message = f"op: {min(operators)} has one family. Remove family."
        elif name in known:
            message = f"family {name} needs target: {' or '.join(known[name].targets)}. "
            message += f"Set that, or use family: {' or '.join(fitting)}."
        document.report(["space", FAMILY], message)
    return [known[name] for name in fitting if name in names and {*names} <= {*fitting}], pins


def _wanted(
    document: Document, entries: Sequence[Entry], target: Target, runner: RunnerSection
) -> list[_Wanted]:
    """Return the entries' distinct workloads that can be tuned, and record why any other can't."""
    found: dict[str, _Wanted] = {}
    for position, entry in enumerate(entries):
        workloads = [] if entry.values is None else entry.workloads(target)
        for workload in workloads:
            if entry.ranges and (empty := [s for s in entry.ranges.typical if not s.least]):
                message = (
                    f"{label_of(entry.place)}.{empty[0]} can't be 0 in an operator. Give min: 1."
                )
                document.report([*entry.place, empty[0].name], message)
                continue
            # With no file, no line shows which entry is meant.
            is_unclear = len(workloads) > 1 or (len(entries) > 1 and not document.path)
            ranges = entry.ranges
            fixed = (
                [*map(workload.at_sizes, [ranges.first, *ranges.corners])] if ranges else [workload]
            )
            if all(_is_possible(document, entry, e, target, runner, is_unclear) for e in fixed):
                if ranges and (
                    target.kind == "opencl" or not workload.takes_its_ranges(target.kind == "cuda")
                ):
                    message = (
                        f"no kernel for target: {target.kind} takes {workload.name} with {ranges}."
                    )
                    document.report(entry.place, f"{message} List the sizes instead.")
                    continue
                each = found.setdefault(
                    f"{workload.name} {ranges}", _Wanted(fixed[0], workload, ranges)
                )
                each.entries |= {position} if len(entries) > 1 else set()
                if entry.name and entry.name not in each.names:
                    each.names.append(entry.name)
    return [*found.values()]


def _is_possible(
    document: Document,
    entry: Entry,
    workload: Workload,
    target: Target,
    runner: RunnerSection,
    is_unclear: bool,
) -> bool:
    """Return whether some family can build the workload and it can be checked, or record why not.

    If `is_unclear`, the line alone doesn't say which workload has the error, so the message does.
    """
    if not (problems := workload.problems(target)):
        declined = [f.declines(workload, target) for f in families_for(workload.op, target.kind)]
        problems = min(declined, key=len, default=[])
    for problem in problems:
        which = f" (In {workload.name}.)" if is_unclear else ""
        document.report([*entry.place, problem.key], problem.message + which)
    if not problems and (shortfall := memory_shortfall(workload, target, runner)):
        sizes = [name for name, key in entry.kind.keys.items() if key.is_size]
        place = [*entry.place, *sizes] if len(sizes) == 1 else entry.place
        document.report(place, f"{workload.name} {shortfall}. Make {joined(sizes, 'or')} smaller.")
        return False
    return not problems


def _pin_entries(
    document: Document, wanted: Sequence[_Wanted], key: str, knobs: Any, target: Target
) -> None:
    """Give the pins under a `kernel.NAME` key to the entries whose names match it."""
    pattern = key.removeprefix(_ONE_ENTRY)
    matched = [each for each in wanted if any(fnmatchcase(name, pattern) for name in each.names)]
    if not isinstance(knobs, dict) or not knobs:
        message = f"{key} can't be {show(knobs)}. Give it knobs, as in {key}: {{unroll: 4}}."
        document.report(["space", key], message)
        return
    if not matched:
        known = [name for each in wanted for name in each.names]
        remedy = suggest(pattern, known) if known else f"Give one name: {pattern}."
        document.report(["space", key], f"no entry of workload has the name '{pattern}'. {remedy}")
    for each in matched:
        for spelled, value in knobs.items():
            knob, place = usual_key(str(spelled)), ("space", key, str(spelled))
            if value is None:
                continue
            # A later pin overrides an earlier one, but not one for another entry of this workload.
            names = {name for name in each.names if fnmatchcase(name, pattern)}
            others, earlier = each.pinned_for.get(knob, (names, value))
            if earlier != value and not others & names:
                both = f"{min(others)} and {min(names)} are one workload, with one kernel"
                document.report(place, f"{both}, so {knob} can't differ. Keep one pin.")
            each.places[knob], each.pinned_for[knob] = place, (names, value)
            if knob == FAMILY:
                each.families = _named_families(document, place, each.workload, value, target)
            else:
                each.pins[knob] = value


def _named_families(
    document: Document, place: Place, workload: Workload, value: Any, target: Target
) -> list[Family]:
    """Return the families that one entry's pin names, or all of them if it has an error."""
    known = {each.name: each for each in families_for(workload.op, target.kind)}
    names = [*map(usual_name, value if isinstance(value, list) and value else [value])]
    for name in (unknown := [name for name in names if name not in known]):
        message = f"op: {workload.op} has no family '{name}' for target: {target.kind}."
        document.report(place, f"{message} {suggest(name, known)}")
    return [family for name, family in known.items() if unknown or name in names]


def _share_pins(
    document: Document,
    wanted: Sequence[_Wanted],
    families: Sequence[Family],
    pins: Mapping[str, Any],
    target: Target,
) -> None:
    """Give each workload of a list those of the spec's families and pins that it has.

    Record an error for any that no workload has. An entry's own pins take precedence.
    """
    workloads = [each.workload for each in wanted]
    is_family_pinned = read_pins(document).get(FAMILY) is not None
    for family in families if is_family_pinned else ():
        declined = [family.declines(w, target) for w in workloads if w.op == family.operator]
        if all(declined):
            message = f"family {family.name} takes no entry of workload: {declined[0][0].message}"
            document.report(["space", FAMILY], f"{message} Remove it.")
    searched: dict[str, None] = {}
    every_knob: set[str] = set()
    for each in wanted:
        workload = each.workload
        if FAMILY not in each.places and all(f.declines(workload, target) for f in each.families):
            each.families = families_for(workload.op, target.kind)
        taking = [f for f in each.families if pins and not f.declines(workload, target)]
        knobs = {knob.name for family in taking for knob in family.space(workload, target).knobs}
        each.pins = {name: value for name, value in pins.items() if name in knobs} | each.pins
        searched |= dict.fromkeys(family.name for family in taking)
        every_knob |= knobs
    for pin in (pin for pin in pins if pin not in every_knob):
        message = f"'{pin}' is not a knob of {' or '.join(searched)}."
        is_entry = any(pin in each.names for each in wanted)
        remedy = f"Write {_ONE_ENTRY}{pin}." if is_entry else suggest(pin, sorted(every_knob))
        document.report(["space", pin], f"{message} {remedy}")
