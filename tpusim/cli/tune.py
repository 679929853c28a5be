"""`tpusim tune`: its options, its inputs and its reports."""

import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tpusim.cli.executors import MAX_JOBS, executor_for
from tpusim.cli.options import (
    AsJson,
    Donate,
    Fuse,
    Precision,
    Strict,
    Topology,
    file_option,
    graph_options,
    parse_spaces,
    split_values,
)
from tpusim.cli.program_loader import bind, find_program, locating_errors, parse_settings
from tpusim.cli.terminal import show, show_json
from tpusim.errors import Error, suggest
from tpusim.report import PICTURE_SUFFIXES


def _many(flag: str, metavar: str, description: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{description} Repeatable.")


Texts = list[str] | None


def tune(
    program: Annotated[
        str, Argument(metavar="PROGRAM", help="A library kernel (matmul), or file.py:function.")
    ],
    inputs: Annotated[Texts, Argument(metavar="INPUT", help="As for `tpusim run`.")] = None,
    space: Annotated[
        Texts, _many("--space", "NAME=A,B", "Values to try, in place of the default tile sizes.")
    ] = None,
    settings: Annotated[Texts, _many("--set", "NAME=VALUE", "A parameter to hold fixed.")] = None,
    chip: Annotated[Texts, _many("--chip", "A,B", "Chips or TOML files; v5e by default.")] = None,
    dtype: Annotated[Texts, _many("--dtype", "A,B", "Dtypes for the inputs.")] = None,
    shapes: Annotated[
        Texts, _many("--shapes", "INPUT,INPUT", "Another set of inputs, such as 512x768,768x768.")
    ] = None,
    chip_set: Annotated[
        Texts, _many("--chip-set", "FIGURE=A,B", "Values for a chip's figure: mxu_size=64,128.")
    ] = None,
    topology: Topology = None,
    precision: Precision = "default",
    cores: Annotated[int | None, Option(metavar="N", help="TensorCores; all by default.")] = None,
    fuse: Fuse = None,
    donate: Donate = None,
    strict: Strict = False,
    budget: Annotated[
        int | None, Option(metavar="N", min=1, help="Search, with N trials for each setting.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="Seeds the search.")] = 0,
    top: Annotated[int, Option(metavar="N", min=1, help="Rows for each setting.")] = 10,
    csv: Annotated[Path | None, file_option("Save every trial as CSV.")] = None,
    as_json: AsJson = False,
    plot: Annotated[Path | None, file_option("Save a heat map: .png or .svg.")] = None,
    resume: Annotated[
        Path | None, file_option("Keep finished trials here, and skip those it has.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask scheduler.")
    ] = None,
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, max=MAX_JOBS, help="Run them in N processes.")
    ] = None,
) -> None:
    """Find the fastest tile sizes, on any number of shapes, dtypes and chips."""
    from tpusim.cli.program_arguments import (
        find_tuned_inputs,
        on_slice,
        sweep_inputs,
        with_file_dtypes,
    )
    from tpusim.io.outputs import require_writable
    from tpusim.report.tuning import Progress
    from tpusim.tuner.search_space import tile_keywords
    from tpusim.tuner.sweep_axes import settings_of
    from tpusim.tuner.tune import sweep

    for path, suffixes in ((csv, (".csv",)), (plot, PICTURE_SUFFIXES)):
        if path:
            require_writable(path, suffixes)
            if resume and os.path.realpath(resume) == os.path.realpath(path):
                raise Error(f"{path} is also the --resume file; give each a name of its own")
    fixed, keywords = parse_settings(settings or []), parse_spaces("--space", space or [])
    for name in fixed.keys() & keywords.keys():
        raise Error(f"{name} is in both --set and --space; leave one of them out")
    sets = [inputs] if inputs else []
    sets += [split_values("--shapes", [text]) for text in shapes or []]
    if len(set(map(len, sets))) > 1:
        raise Error("each --shapes lists all of the inputs, such as --shapes 512x768,768x768")
    chips = split_values("--chip", chip) or ["v5e"]
    axes = _axes(chips, split_values("--dtype", dtype), chip_set or [])
    axes |= {"shapes": sets} if shapes else {}

    with locating_errors(program), redirect_stdout(sys.stderr), on_slice(chips[0], topology):
        function = find_program(program)
        swept = settings_of(axes, chips[0], partial(sweep_inputs, inputs or []))
        count = len(swept[0].inputs.arguments)
        # Check the signature against the keywords that the sweep will give.
        placeholders = dict.fromkeys(keywords or tile_keywords(function, count))
        bind(program, function, count, placeholders | fixed)
        found_inputs = find_tuned_inputs(sets[0] if sets else [], axes.get("dtype", [None])[0])
        bound = with_file_dtypes(partial(function, **fixed), found_inputs)
        options = {"precision": precision, "cores": cores, "strict": strict, "topology": topology}
        options |= graph_options(fuse, donate)
        with executor_for(scheduler, jobs) as executor, Progress(True, 0) as progress:
            found = sweep(bound, swept, keywords, executor, budget, seed, resume, progress, options)

    if csv:
        found.save_csv(csv)
    if plot and found.bests:
        found.save_plot(plot)
    if as_json:
        show_json(found.to_dict())
    elif found.bests:
        show(found.table(top))
    _ = found.best  # says why, if nothing can run


def _axes(chips: list[str], dtypes: list[str], chip_set: list[str]) -> dict[str, list[Any]]:
    from tpusim.chips.model import FIGURES
    from tpusim.io.inputs import named_format

    axes = parse_spaces("--chip-set", chip_set)
    for name in axes.keys() - set(FIGURES):
        raise Error(f"a chip has no figure {name!r}; {suggest(name, FIGURES)}")
    if len(chips) > 1:
        axes["chip"] = list(chips)
    if dtypes:
        axes["dtype"] = list(map(named_format, dtypes))
    return axes
