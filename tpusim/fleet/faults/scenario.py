"""The settings of `goodput`, each with its default and its range.

This one table gives the function its keywords and the command its options, so it imports little.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import cached_property
from numbers import Real
from typing import Any, Self

from tpusim.errors import Error, suggest

DAY_SECONDS = 86_400
MAX_DAYS = 3650
MAX_CHIPS = 2**22
CUBE_CHIPS = 64  # 4×4×4, the part of a pod that optical switches can join to any other

_MAX_SECONDS = MAX_DAYS * DAY_SECONDS


def _setting(default: object, description: str, kind: type, **rules: object) -> Any:
    return field(default=default, metadata={"kind": kind, "help": description, **rules})


def _number(default: float | None, text: str, least: float = 0, most: float = _MAX_SECONDS) -> Any:
    return _setting(default, text, float, range=(least, most))


def _count(default: int | None, text: str, least: int = 1, most: int = MAX_CHIPS) -> Any:
    return _setting(default, text, int, range=(least, most))


def _choice(text: str, *choices: str) -> Any:
    return _setting(choices[0], text, str, choices=choices)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    step: float = _number(1.0, "Seconds that a step takes.", 1e-9)
    chips: int = _count(None, "Chips that the job runs on.")
    chips_per_host: int = _count(4, "Chips that fail together.")
    replicas: int = _count(1, "Equal slices that the job is made of.", most=4096)
    days: float = _number(None, "Days in a run; the whole trace, or 30.", 1e-3, MAX_DAYS)
    runs: int = _count(8, "Independent runs, for the confidence interval.", most=1000)
    seed: int = _count(0, "Seeds every run.", 0, 2**64)

    faults_per_host_day: float = _number(None, "Independent faults; 0.0042 with no trace.")
    offender_share: float = _number(0.0, "The share of hosts that are repeat offenders.", most=1)
    offender_factor: float = _number(20.0, "How many times as often those fail.", 1)
    faults_per_rack_day: float = _number(0.0, "Faults that take a whole rack down.")
    hosts_per_rack: int = _count(16, "Hosts in a rack.")
    trace: Any = field(default=None, metadata=dict(kind=str, help="Faults to replay: JSON or CSV."))
    trace_hosts: int = _count(None, "Hosts that the trace watched; by default, as many as here.")
    stragglers_per_host_day: float = _number(0.0, "How often a host turns slow.")
    straggler_slowdown: float = _number(1.5, "How many times as long a step then takes.", 1)
    straggler_seconds: float = _number(3600.0, "How long it stays slow, on average.")

    checkpoint: str = _choice("Where a checkpoint goes while the job waits.", "storage", "memory")
    interval_seconds: float = _number(None, "Work between checkpoints; the best by default.", 1e-9)
    checkpoint_seconds: float = _number(None, "A checkpoint's fixed pause; 60 if it has no size.")
    checkpoint_bytes: float = _number(0.0, "A checkpoint's size.", most=1e18)
    storage_bytes_per_second: float = _number(1e10, "Bandwidth for the whole job.", 1, 1e18)
    memory_bytes_per_second: float = _number(1e10, "Bandwidth to each host's memory.", 1, 1e18)

    detection_seconds: float = _number(0.0, "How long the job hangs before a fault is noticed.")
    restart_seconds: float = _number(300.0, "From then until it runs, less reading a checkpoint.")
    recovery: str = _choice("What a fault restarts.", "all", "replica")
    stall_seconds: float = _number(180.0, "How long the other replicas stall while one leaves.")
    spare_chips: int = _count(None, "Chips that stand by; always enough by default.", 0)
    repair_seconds: float = _number(86_400.0, "How long a host stays down, on average.")
    isolate_after: int = _count(None, "Faults after which a host is the last spare to be used.")
    wiring: str = _choice("What a spare replaces: host, cube or slice.", "any", "optical", "fixed")

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Self:
        """The settings, checked. `None` stands for the default."""
        rules = {each.name: each.metadata for each in fields(cls)}
        for name in settings:
            if name not in rules:
                raise Error(f"there is no setting {name!r}; {suggest(name, rules)}")
        given = {name: value for name, value in settings.items() if value is not None}
        checked = {name: _checked(name, value, rules[name]) for name, value in given.items()}
        checked.setdefault("faults_per_host_day", 0.0 if "trace" in given else 0.0042)
        checked.setdefault("checkpoint_seconds", 0.0 if checked.get("checkpoint_bytes") else 60.0)
        scenario = cls(**checked)
        scenario._require_parts()
        scenario._require_whole_blocks()
        return scenario

    @property
    def seconds(self) -> float:
        return self.days * DAY_SECONDS

    @property
    def all_chips(self) -> int:
        return self.chips + (self.spare_chips or 0)

    @property
    def all_hosts(self) -> int:
        return self.all_chips // self.chips_per_host

    @property
    def slice_chips(self) -> int:
        return self.chips // self.replicas

    @property
    def block_chips(self) -> int:
        """A block is what one fault puts out of use, and what one spare replaces."""
        sizes = {"any": self.chips_per_host, "optical": CUBE_CHIPS, "fixed": self.slice_chips}
        return sizes[self.wiring]

    @property
    def groups(self) -> int:
        """A group is what one fault restarts."""
        return self.replicas if self.recovery == "replica" else 1

    @cached_property
    def storage_seconds(self) -> float:
        """To write a checkpoint to storage, or to read it."""
        return self.checkpoint_bytes / self.storage_bytes_per_second

    @cached_property
    def memory_seconds(self) -> float:
        """To copy a checkpoint to the memory of all the job's hosts, or from it."""
        hosts = self.chips // self.chips_per_host
        return self.checkpoint_bytes / (hosts * self.memory_bytes_per_second)

    @property
    def pause_seconds(self) -> float:
        in_memory = self.checkpoint == "memory"
        copy_seconds = self.memory_seconds if in_memory else self.storage_seconds
        return self.checkpoint_seconds + copy_seconds

    def _require_parts(self) -> None:
        if self.chips is None:
            raise Error("say how many chips the job has, with chips=16384 or --chips 16384")
        if self.checkpoint == "memory" and not self.checkpoint_bytes:
            raise Error("a checkpoint in memory needs a size; give checkpoint_bytes")
        if self.recovery == "replica" and self.replicas == 1:
            raise Error("a replica recovers from the others; give replicas, 2 or more")
        if self.trace_hosts and self.trace is None:
            raise Error("trace_hosts describes a trace; give one, or leave it out")
        if self.spare_chips is None and (self.isolate_after or self.wiring != "any"):
            name = "isolate_after" if self.isolate_after else "wiring"
            raise Error(f"{name} changes nothing with endless spares; give spare_chips, 0 or more")

    def _require_whole_blocks(self) -> None:
        unit, name = self.chips_per_host, "hosts"
        if self.wiring == "optical":
            if CUBE_CHIPS % unit:
                raise Error(f"a cube has {CUBE_CHIPS} chips; make chips_per_host divide that")
            unit, name = CUBE_CHIPS, "cubes"
        slices = f"{self.replicas} replicas of " if self.replicas > 1 else ""
        for setting, whole, parts in (
            ("chips", unit * self.replicas, slices),
            ("spare_chips", unit, ""),
        ):
            if (count := getattr(self, setting) or 0) % whole:
                raise Error(
                    f"{setting} is {count}, which does not make {parts}whole {name} of {unit} "
                    f"chips; give a multiple of {whole}, such as {math.ceil(count / whole) * whole}"
                )


def _checked(name: str, value: Any, rule: Mapping[str, Any]) -> Any:
    if choices := rule.get("choices"):
        if not isinstance(value, str) or value.lower() not in choices:
            raise Error(f"{name} is {value!r}; {suggest(str(value), choices)}")
        return value.lower()
    if "range" not in rule:
        return value
    if name == "step" or name.endswith("_seconds"):
        # A timedelta's own `seconds` leaves out its days and its fractions.
        is_span = isinstance(value, timedelta)
        value = value.total_seconds() if is_span else getattr(value, "seconds", value)
    kind, (least, most) = rule["kind"], rule["range"]
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and (kind is float or value == int(value))):
        wanted = f"a {'whole ' * (kind is int)}number from {least:,.10g} to {most:,.10g}"
        raise Error(f"{name} must be {wanted}, not {str(value)[:60]!r}")
    return kind(value)
