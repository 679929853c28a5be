"""`sweep`: a simulation for each combination of settings, here or on many workers.

A result needs only `to_dict()`. If it also has `_headline()`, a dict of a few figures by name,
those are its columns in the table and the plot; otherwise the numbers of `to_dict()` are. Columns
named `low` and `high` bound the first one. A result's `notes` follow the table.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

from tpusim.errors import Error, suggest
from tpusim.io.json_values import to_json
from tpusim.report import sweeps as views
from tpusim.report.text import Record, assignments
from tpusim.tuner.search_space import distinct_values
from tpusim.tuner.trials import Params
from tpusim.tuner.workers import ExecutorLike, Pickled, Workers, deserialize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")

FORMAT = 1
MAX_RUNS = 10_000


@dataclass(frozen=True, repr=False)
class Sweep:
    """The settings, with the space's last keyword changing fastest, and the result of each."""

    settings: list[dict[str, Any]]
    results: list[Any]

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Any]]:
        return zip(self.settings, self.results, strict=True)

    def to_dict(self) -> dict[str, Any]:
        runs = [{"setting": to_json(each), "result": result.to_dict()} for each, result in self]
        return {"format": FORMAT, "runs": runs}

    def table(self) -> str:
        """A row for each setting."""
        return views.table(self.settings, list(map(_columns, self.results)))

    def plot(self, x: str | None = None, y: str | None = None) -> "Figure":
        """The column `y` over the keyword `x`, a line for each setting of the other keywords."""
        return views.figure(self.settings, list(map(_columns, self.results)), x, y)

    def __repr__(self) -> str:
        notes = views.note_lines([getattr(each, "notes", ()) for each in self.results])
        return "\n".join([self.table(), *notes])


def sweep(
    function: Callable[..., object],
    space: Mapping[str, object],
    *,
    executor: ExecutorLike = None,
    **fixed: object,
) -> Sweep:
    """Call `function(**fixed, **setting)` for each combination of the values in `space`.

    `function` is `goodput`, `place`, `pod.step` or `pod.collective`. `executor` is a
    `concurrent.futures.Executor` or a Dask client, as for `tune`; the results do not depend on it.
    """
    _check_names(function, space, fixed)
    values = [distinct_values(name, given) for name, given in space.items()]
    if (count := math.prod(map(len, values))) > MAX_RUNS:
        raise Error(f"the sweep has {count:,} runs; give fewer values, for at most {MAX_RUNS:,}")
    settings = [dict(zip(space, chosen, strict=True)) for chosen in product(*values)]
    # Workers sends along the module of the function that it is given: the user's, if any is.
    code = [function, *fixed.values(), *(value for each in values for value in each)]
    workers = Workers(executor, next(filter(_is_users_function, code), function))
    program = workers.serialize(partial(function, **fixed))
    tasks = (partial(_run, program, workers.serialize(setting)) for setting in settings)
    results = dict(workers.run(enumerate(tasks)))
    return Sweep(settings, [results[number] for number in range(count)])


def _check_names(function: object, space: object, fixed: Mapping[str, object]) -> None:
    if not callable(function):
        raise Error(f"sweep takes a function, such as tpusim.fleet.goodput, not {function!r}")
    if not isinstance(space, Mapping) or not space:
        raise Error(f"space maps keywords to values, such as {{'seed': [0, 1]}}, not {space!r}")
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in [*space, *fixed]:
        if not isinstance(name, str) or (name not in parameters and not takes_any):
            raise Error(f"there is no setting {name!r}; {suggest(str(name), parameters)}")
        if name in space and name in fixed:
            raise Error(f"{name} is both swept and fixed; leave one of them out")


def _is_users_function(value: object) -> bool:
    return inspect.isfunction(value) and not value.__module__.startswith("tpusim.")


def _run(
    program: Callable[..., T] | Pickled[Callable[..., T]], pickled: Params | Pickled[Params]
) -> T:
    setting = deserialize(pickled)
    try:
        return deserialize(program)(**setting)
    except MemoryError:
        raise
    except Exception as error:  # Workers would blame any other kind on the executor
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(f"with {assignments(setting)}: {cause}") from error


def _columns(result: Any) -> Record:
    if hasattr(result, "_headline"):
        return dict(result._headline())
    figures = result.to_dict().items()
    return {name: x for name, x in figures if isinstance(x, int | float) and name != "format"}
