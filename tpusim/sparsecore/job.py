"""What the SparseCores are asked to do. Each description checks itself when it is made."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error, suggest
from tpusim.host import require_memory
from tpusim.ir.types import Shape
from tpusim.numerics.formats import HostArray
from tpusim.sparsecore import checks
from tpusim.sparsecore.checks import MAX_IDS, Operand

COMBINERS = ("sum", "mean", "sqrtn")
OPTIMIZERS = ("sgd", "adagrad")
SHARDINGS = ("mod", "block", "hash", "replicated")
LIMITS = ("max_ids_per_partition", "max_unique_ids_per_partition")
MAX_TABLES = 1024
INITIAL_ACCUMULATOR = 0.1


@dataclass(frozen=True, eq=False)
class Lookup:
    """Bags of one table's rows. Bag `i` is `ids[offsets[i]:offsets[i + 1]]`."""

    table: Operand
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]
    weights: Operand | None = None
    combiner: str = "sum"

    def __post_init__(self) -> None:
        _set_fields(self, table=checks.checked_table(self.table))
        ids, offsets = checks.checked_bags(self.ids, self.offsets, self.table.shape[0])
        _set_fields(self, ids=ids, offsets=offsets)
        _set_fields(self, combiner=checks.checked_word(self.combiner, "combiner", COMBINERS))
        if self.weights is not None:
            found = checks.checked_floats(self.weights, "weights", ids.shape, "one for each id")
            _set_fields(self, weights=found)

    @property
    def output_shape(self) -> tuple[int, int]:
        return len(self.offsets) - 1, self.table.shape[1]

    @property
    def has_values(self) -> bool:
        return not isinstance(self.table, Shape) and not isinstance(self.weights, Shape)

    def bags(self) -> NDArray[np.int64]:
        """The bag of each id."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def gains(self) -> NDArray[np.float32]:
        """What each id's row is multiplied by: its weight over the combiner's divisor."""
        given = self.weights
        weights = given if isinstance(given, np.ndarray) else np.ones(len(self.ids), np.float32)
        if self.combiner == "sum":
            return weights
        bags, wide = self.bags(), weights.astype(np.float64)
        with np.errstate(all="ignore"):
            is_mean = self.combiner == "mean"
            totals = np.bincount(bags, wide) if is_mean else np.sqrt(np.bincount(bags, wide**2))
            divisors = totals[bags]
            return np.where(divisors == 0, 0, wide / divisors).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Update:
    """The backward pass of a lookup, given the gradients of its output."""

    lookup: Lookup
    gradients: Operand
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    accumulator: Operand | None = None  # Adagrad's; by default 0.1 everywhere

    def __post_init__(self) -> None:
        if not isinstance(self.lookup, Lookup):
            raise Error(f"an Update takes a Lookup first, not {type(self.lookup).__name__}")
        shape, why = self.lookup.output_shape, "like the lookup's output"
        _set_fields(self, gradients=checks.checked_floats(self.gradients, "gradients", shape, why))
        _set_fields(self, optimizer=checks.checked_word(self.optimizer, "optimizer", OPTIMIZERS))
        _set_fields(self, learning_rate=checks.checked_rate(self.learning_rate))
        if self.accumulator is None:
            return
        if self.optimizer != "adagrad":
            raise Error(f'{self.optimizer} has no accumulator; drop it, or choose "adagrad"')
        table, why = self.lookup.table, "like the table"
        found = checks.checked_floats(self.accumulator, "accumulator", table.shape, why)
        _set_fields(self, accumulator=found)

    @property
    def has_values(self) -> bool:
        operands = self.gradients, self.accumulator
        return self.lookup.has_values and not any(isinstance(x, Shape) for x in operands)

    def state(self) -> tuple[HostArray, ...]:
        """Fresh copies of what the update changes: the table, and Adagrad's accumulator."""
        copies = 1 + (self.optimizer == "adagrad")
        require_memory(4 * copies * self.lookup.table.size, "the updated table")
        table = np.array(self.lookup.table)
        if self.optimizer == "sgd":
            return (table,)
        if self.accumulator is None:
            return table, np.full(table.shape, INITIAL_ACCUMULATOR, np.float32)
        return table, np.array(self.accumulator)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a job is laid out. They change its cost, and never a bit of its values."""

    sharding: str = "mod"
    deduplicate: bool = True
    hot_rows: int = 0
    max_ids_per_partition: int | None = None
    max_unique_ids_per_partition: int | None = None
    minibatching: bool = True
    sparse_cores: int | None = None  # how many to use; all by default

    def __post_init__(self) -> None:
        _set_fields(self, sharding=checks.checked_word(self.sharding, "sharding", SHARDINGS))
        _set_fields(self, hot_rows=checks.checked_count(self.hot_rows, "hot_rows", 0))
        for name in (*LIMITS, "sparse_cores"):
            if (count := getattr(self, name)) is not None:
                _set_fields(self, **{name: checks.checked_count(count, name, 1)})
        for name in ("deduplicate", "minibatching"):
            if not isinstance(switch := getattr(self, name), bool | np.bool_):
                raise Error(f"{name} is {switch!r}; it must be True or False")

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Options":
        """Options from a user's keywords, which may be misspelt."""
        known = [each.name for each in fields(cls)]
        for name in keywords:
            if name not in known:
                raise Error(f"a lookup or an update has no option {name!r}; {suggest(name, known)}")
        return cls(**keywords)


@dataclass(frozen=True, eq=False)
class Job:
    """Lookups that run together, one for each table; or updates that do."""

    work: Sequence[Lookup] | Sequence[Update]
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        work = tuple(self.work) if isinstance(self.work, Sequence) else (self.work,)
        _set_fields(self, work=work)
        if {type(each) for each in self.work} not in ({Lookup}, {Update}):
            raise Error("a job takes a list of Lookups or a list of Updates, with at least one")
        if not isinstance(self.options, Options):
            raise Error(f"options is {self.options!r}; pass a sparsecore.Options")
        ids = sum(len(lookup.ids) for lookup in self.lookups)
        bags = sum(lookup.output_shape[0] for lookup in self.lookups)
        if len(self.work) > MAX_TABLES or max(ids, bags) > MAX_IDS:
            raise Error(
                f"the job has {len(self.work):,} tables, {ids:,} ids and {bags:,} bags; split it "
                f"into jobs of at most {MAX_TABLES:,} tables and {MAX_IDS:,} ids or bags"
            )
        if self.updates:
            require_owners(self.options)

    @property
    def lookups(self) -> list[Lookup]:
        return [each.lookup if isinstance(each, Update) else each for each in self.work]

    @property
    def updates(self) -> list[Update]:
        return [each for each in self.work if isinstance(each, Update)]

    @property
    def has_values(self) -> bool:
        """False if any array is only a shape, which leaves timing alone."""
        return all(each.has_values for each in self.work)


def require_owners(options: Options) -> None:
    if options.sharding == "replicated":
        raise Error("an update needs one owner for each row; shard by mod, block or hash")


def _set_fields(frozen: object, **values: object) -> None:
    vars(frozen).update(values)
