"""The seven resources, the nodes that have them and the jobs that ask for them."""

from dataclasses import dataclass, fields
from numbers import Real
from operator import attrgetter
from typing import Any

from tpusim.errors import Error

MAX_ACCELERATORS = 256  # on one node
MAX_NODES = 20_000
MAX_JOBS = 500_000
_LEAST, _MOST = 1e-9, 1e18  # within these, sums and ratios of amounts stay finite


@dataclass(frozen=True, kw_only=True)
class Amounts:
    """An amount of each resource. Bandwidths are in bytes a second."""

    cpu_cores: float = 0
    ram_bytes: float = 0
    accelerators: float = 0
    hbm_bytes: float = 0
    network_bandwidth: float = 0
    storage_bandwidth: float = 0
    io_cpu_cores: float = 0


FIELDS = tuple(field.name for field in fields(Amounts))
RESOURCES = ("cpu", "ram", "accelerators", "hbm", "network", "storage", "io_cpu")
CPU, ACCELERATORS = 0, 2
EXCLUSIVE, IO = slice(0, 5), slice(5, 7)  # only I/O can be oversubscribed, which slows its users

amounts_of = attrgetter(*FIELDS)


@dataclass(frozen=True, kw_only=True)
class Node(Amounts):
    """A machine, with accelerators of one model."""

    name: str = ""
    model: str = ""

    def __post_init__(self) -> None:
        _check_amounts(self)
        if not isinstance(self.model, str):
            raise Error(f"a node's model is a name, such as 'v5e', not {self.model!r}")
        if self.accelerators % 1 or self.accelerators > MAX_ACCELERATORS:
            raise Error(
                f"a node has a whole number of accelerators, at most {MAX_ACCELERATORS}, "
                f"not {self.accelerators:g}"
            )


@dataclass(frozen=True, kw_only=True)
class Job(Amounts):
    """Work for one node. It asks for whole accelerators, or for a share of one."""

    name: str = ""
    models: tuple[str, ...] = ()  # those that it can run on; any, if there are none
    arrival_seconds: float = 0
    duration_seconds: float | None = None  # with all the I/O that it asks for

    def __post_init__(self) -> None:
        _check_amounts(self)
        check_amount("arrival_seconds", self.arrival_seconds)
        if self.duration_seconds is not None:
            check_amount("duration_seconds", self.duration_seconds)
        if self.accelerators > 1 and self.accelerators % 1:
            raise Error(
                f"a job asks for whole accelerators or a share of one, not {self.accelerators:g}"
            )
        models: object = [self.models] if isinstance(self.models, str) else self.models
        if not isinstance(models, list | tuple) or not all(isinstance(x, str) for x in models):
            raise Error(f"a job's models are names, such as ('v5e', 'v6e'), not {self.models!r}")
        object.__setattr__(self, "models", tuple(filter(None, models)))


def check_amount(name: str, value: Any, may_be_zero: bool = True) -> None:
    is_number = isinstance(value, float | int | Real) and not isinstance(value, bool)
    if not is_number or not (_LEAST <= value <= _MOST or (may_be_zero and value == 0)):
        allowed = f"{'0, or ' * may_be_zero}a number from {_LEAST:g} to {_MOST:g}"
        raise Error(f"{name} must be {allowed}, not {value!r}")


def _check_amounts(amounts: Amounts) -> None:
    for name, value in zip(FIELDS, amounts_of(amounts), strict=True):
        check_amount(name, value)
