"""`tune`: a program's timing for many tile sizes, and over shapes, dtypes and chips."""

import gc
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tpusim.chips import Chip
from tpusim.chips.measured_errors import statement
from tpusim.compiler.vliw.symbols import plan_buffers
from tpusim.engines.diagnosis import NeedsValues
from tpusim.errors import Error, PortabilityWarning, suggest
from tpusim.io.json_values import json_key
from tpusim.io.outputs import atomic_write
from tpusim.ir.source_locations import collected_warnings, ignored_warnings
from tpusim.numerics.integers import is_integer
from tpusim.profiler.kinds_of_work import ON_SEVERAL_CHIPS
from tpusim.report import PICTURE_SUFFIXES
from tpusim.report import tuning as views
from tpusim.runtime.compiled import Argument, Compiled, lower_for, with_programs
from tpusim.runtime.garbage import GAPS_ARE_ERRORS
from tpusim.runtime.options import Options, check_options
from tpusim.runtime.run import execute
from tpusim.trace import context
from tpusim.trace.arguments import Program, admit_arguments, flat_program
from tpusim.tuner import search_space, sweep_axes
from tpusim.tuner.record_file import Record, read_record
from tpusim.tuner.search_space import Space
from tpusim.tuner.size_probes import Sizes, Traced
from tpusim.tuner.sweep import Plan, Sweep, WantsValues, count_trials
from tpusim.tuner.sweep_axes import Setting
from tpusim.tuner.trials import Params, by_setting, ranked
from tpusim.tuner.trials import Trial as Trial
from tpusim.tuner.workers import ExecutorLike, Pickled, Workers, deserialize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Tuning:
    trials: list[Trial]  # fastest first; those that cannot run come last
    untuned: list[Trial]  # with the program's own tiles, for each setting with a default space
    accuracy: list[str]  # which chips have been checked against real ones, and what is stale

    @property
    def best(self) -> Trial:
        """The fastest trial of all. Raises `Error` if none can run."""
        if all(trial.error is not None for trial in self.trials):
            raise Error(views.why_none_runs([trial.to_dict() for trial in self.trials]))
        return self.trials[0]

    @property
    def bests(self) -> list[Trial]:
        """The fastest trial of each setting that has one, fastest first."""
        return [group[0] for group in by_setting(self.trials) if group[0].error is None]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The trials in a resume file, whether or not its sweep has finished.

        Those that another version of tpusim timed rank after the rest, and `accuracy` says so.
        """
        found = read_record(Path(os.path.expanduser(path)))
        is_default = bool(found.sweep and found.sweep.get("default_space"))
        trials, untuned = dict[str, Trial](), dict[str, Trial]()
        for part in (found.trusted, found.stale):
            in_order = sorted(part.values(), key=lambda t: [_order(x) for x in t.params.values()])
            for trial in ranked(in_order):
                if is_default and not trial.params and trial.error is None:
                    untuned.setdefault(json_key(trial.setting), trial)
                else:
                    kernel = (is_default and trial._digest) or trial.params
                    trials.setdefault(json_key([trial.setting, kernel]), trial)
        running_first = sorted(trials.values(), key=lambda trial: trial.error is not None)
        notes = [views.stale_note(len(found.stale))] if found.stale else []
        return cls(running_first, list(untuned.values()), notes)

    def to_dict(self) -> dict[str, Any]:
        listed = {"bests": self.bests, "untuned": self.untuned, "trials": self.trials}
        return {
            "format": FORMAT,
            "accuracy": list(self.accuracy),
            "best": self.best.to_dict() if listed["bests"] else None,
            **{name: [trial.to_dict() for trial in trials] for name, trials in listed.items()},
        }

    def table(self, top: int = 10) -> str:
        """The `top` trials of each setting, and why others cannot run."""
        return views.table(self.to_dict(), top)

    def save_csv(self, path: PathLike) -> None:
        with atomic_write(Path(path), (".csv",)) as file:
            file.write(views.csv_text([trial.to_dict() for trial in self.trials]).encode())

    def save_json(self, path: PathLike) -> None:
        with atomic_write(Path(path), (".json",)) as file:
            file.write(f"{json.dumps(self.to_dict(), indent=2, allow_nan=False)}\n".encode())

    def plot(self, x: str | None = None, y: str | None = None) -> "Figure":
        """A heat map of the best time over two keywords or axes of the sweep."""
        from tpusim.report.heatmap import heat_map  # matplotlib is slow to import

        _ = self.best  # raises if no trial can run
        return heat_map(self.to_dict(), x, y)

    def save_plot(self, path: PathLike, x: str | None = None, y: str | None = None) -> None:
        with atomic_write(Path(path), PICTURE_SUFFIXES) as file:
            self.plot(x, y).savefig(file, format=Path(path).suffix[1:].lower(), dpi=150)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return views.html_table(self.to_dict(), 10)


def tune(
    fn: Program,
    *args: object,
    space: Mapping[str, object] | None = None,
    executor: ExecutorLike = None,
    budget: int | None = None,
    seed: int = 0,
    resume: PathLike | None = None,
    progress: bool = True,
    **run_options: Any,
) -> Tuning:
    """Time `fn(*args, **params)` for each choice of `params`, and rank the choices.

    `space` maps keywords of `fn` to their values; with none, its tile keywords get a default space.
    It may also hold "shapes", "dtype", "chip" and any figure of a chip, and each combination of
    those is tuned apart, in at most `budget` trials that run. `executor` is a Dask client or a
    `concurrent.futures.Executor`. `resume` names a file that keeps finished trials. Other options
    are `run`'s; with `strict`, a choice that draws a `PortabilityWarning` cannot run.
    """
    if not isinstance(space, Mapping | None):
        raise Error(f"space maps keywords to values, such as {{'bm': [128, 256]}}, not {space!r}")
    chip = check_options(**run_options).chip
    fn, args = flat_program(fn, args)
    keywords, axes = _split_space(fn, len(args), space or {})
    inputs_for = partial(sweep_axes.array_inputs, admit_arguments(args))
    swept = sweep_axes.settings_of(axes, chip, inputs_for)
    with views.Progress(progress) as shown:
        return sweep(fn, swept, keywords, executor, budget, seed, resume, shown, run_options)


def sweep(
    fn: Program,
    swept: list[Setting],
    keywords: Space,
    executor: ExecutorLike,
    budget: int | None,
    seed: int,
    resume: PathLike | None,
    progress: views.Progress,
    run_options: dict[str, Any],
) -> Tuning:
    budget = budget if budget is None else _whole("budget", budget, 1)
    seed, workers = _whole("seed", seed, 0), Workers(executor, fn)
    run_options = {name: value for name, value in run_options.items() if name != "chip"}
    options = [check_options(setting.chip, **run_options) for setting in swept]
    plans = _plans(fn, swept, keywords, options, budget)
    count_trials(plans, budget)
    function = fn.func if isinstance(fn, partial) else fn
    chosen = {
        "program": getattr(function, "__name__", type(function).__name__),
        "keywords": sorted(fn.keywords.items()) if isinstance(fn, partial) else [],
        "space": sorted(keywords.items()),
        "default_space": plans[0].is_default,
        "precision": options[0].precision,
        "fuse": options[0].fuse,
        "strict": options[0].strict,
        "donate": options[0].donate,
        "topology": options[0].slice and options[0].slice.name,
        "settings": [setting.identity(only_chosen=True) for setting in swept],
    }
    identity = chosen | {
        "cores": [each.cores for each in options],
        "settings": [setting.identity() for setting in swept],
    }
    driver = Sweep(partial(_run_trial, run_options), workers, Record(resume, identity, chosen))
    with _old_objects_frozen():
        driver.run(plans, budget, seed, progress.show)
    own = [(plan.setting, Params()) for plan in plans if plan.is_default and plan.space]
    untuned = {number: trial for number, trial, _ in driver.trials(own) if trial.error is None}
    found = Tuning(
        ranked(trial for plan in plans for trial in plan.ranking(budget)),
        [untuned[number] for number in sorted(untuned)],
        list(dict.fromkeys(map(_accuracy, options))),
    )
    winners = found.bests or ([found.best] if options[0].strict else [])  # which then raises
    for message in dict.fromkeys(message for trial in winners for message in trial.warnings):
        warnings.warn(message, PortabilityWarning, stacklevel=3)
    return found


def _accuracy(options: Options) -> str:
    if options.slice and options.slice.chips > 1:
        return statement(options.chip, ON_SEVERAL_CHIPS, options.cores)
    return options.chip.accuracy


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Trials make much garbage, and each full collection would walk all of Numba's objects."""
    is_ours = not gc.get_freeze_count()
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def _split_space(fn: Program, inputs: int, given: Mapping[str, object]) -> tuple[Space, Space]:
    """The program's keywords, which take precedence, and the sweep's own axes."""
    if not callable(fn):
        raise Error(f"a program is a function, such as tpusim.kernels.matmul, not {fn!r}")
    free, keywords, axes = search_space.free_keywords(fn, inputs), Space(), Space()
    for name, values in given.items():
        if name in sweep_axes.AXES and name not in free:
            axes[name] = search_space.distinct_values(name, values)
        elif isinstance(name, str) and (name in free or "**" in free):
            keywords[name] = search_space.distinct_values(name, values)
        else:
            known = suggest(str(name), [*free, *sweep_axes.AXES])
            raise Error(f"{name!r} is no keyword of the program or axis of a sweep; {known}")
    return keywords, axes


def _plans(
    fn: Program, swept: list[Setting], keywords: Space, options: list[Options], budget: int | None
) -> list[Plan]:
    tiles = search_space.tile_keywords(fn, len(swept[0].inputs.arguments))
    if keywords or (not tiles and swept[0].labels):
        return [Plan(setting, keywords, is_default=False) for setting in swept]
    if not tiles:
        raise Error(
            "the program has no free tile keywords (such as bm or block_q); say what to vary, "
            "with space={'NAME': [...]} or --space NAME=A,B"
        )
    plans, problems = [], []
    for setting, chosen in zip(swept, options, strict=True):
        arguments = setting.inputs.arguments
        trace, shapes = partial(_probe, fn, arguments, chosen), [x.shape for x in arguments]
        try:
            found, own = search_space.default_space(trace, tiles, shapes, setting.chip, budget)
        except Exception as problem:  # the setting's one trial will report it
            found, own = {}, {}
            problems.append(problem)
        plans.append(Plan(setting, found, is_default=True, own_sizes=own))
    if len(problems) == len(plans):
        raise problems[0]
    return plans


def _probe(fn: Program, arguments: list[Argument], options: Options, sizes: Sizes) -> Traced:
    with ignored_warnings():
        traced = lower_for(partial(fn, **sizes), arguments, replace(options, strict=False))
    fits = all(
        plan_buffers(x).used_bytes <= (x.vmem_limit_bytes or options.chip.vmem_limit_bytes)
        for x in traced._kernels
    )
    return Traced(traced._kernels, _digest(traced), fits)


def _digest(traced: Compiled) -> str:
    """On a slice, the collectives between the kernels tell programs apart too."""
    text = "\n".join([*traced.kernels, *[traced.optimized] * bool(traced._partition)])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@collected_warnings()  # the trial lists them
def _run_trial(
    run_options: dict[str, Any],
    fn: Program | Pickled[Program],
    params: Params | Pickled[Params],
    chip: Chip,
    arguments: list[Argument],
    values: list[Argument] | None,
) -> Trial:
    program = partial(deserialize(fn), **deserialize(params))
    options = check_options(chip, **run_options)
    trial = Trial()
    try:
        traced = lower_for(program, arguments, options)
        trial = Trial(_digest=_digest(traced))
        compiled = with_programs(traced, options)
        with context.setting(GAPS_ARE_ERRORS, True):
            try:
                result = execute(compiled, arguments, options)
            except NeedsValues as error:
                if values is None:
                    return WantsValues(error=str(error), _digest=trial._digest)
                result = execute(compiled, values, options)
    except MemoryError:
        raise
    except Exception as error:  # a kernel refuses tiles with an assert as often as with an Error
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return replace(trial, error=cause.removesuffix(": "))
    figures = ("cycles", "seconds", "utilization", "vmem_bytes", "bound", "warnings")
    return replace(trial, **{name: getattr(result, name) for name in figures})


def _whole(name: str, value: object, least: int) -> int:
    if not is_integer(value) or value < least:
        raise Error(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))
