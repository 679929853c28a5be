"""The commands, their options, and the exit codes."""

import traceback
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tpusim import __version__
from tpusim.cli import fleet, pod
from tpusim.cli.diff import diff
from tpusim.cli.embed import embed
from tpusim.cli.model import model
from tpusim.cli.options import (
    AsJson,
    Donate,
    Engine,
    Fuse,
    Precision,
    Strict,
    Topology,
    file_option,
    graph_options,
)
from tpusim.cli.scalesim import require_whole_chip, run_layers
from tpusim.cli.terminal import rendered, show, show_error, show_json
from tpusim.cli.tune import tune
from tpusim.errors import CheckFailed, Error
from tpusim.importers.scalesim import is_topology

CHECK_FAILED, BAD_INPUT, OUR_FAULT = 1, 2, 70

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Program = Annotated[
    str,
    Argument(
        metavar="PROGRAM",
        help="A library kernel (matmul), file.py:name (a function or a model, in NumPy, JAX or "
        "PyTorch), StableHLO (.mlir, .mlirbc) or a graph (.graph). `run` also takes a SCALE-Sim "
        "topology (.csv).",
    ),
]
Inputs = Annotated[
    list[str] | None,
    Argument(
        metavar="INPUT",
        help="a.npy, a.npz:key, model.safetensors:key, or 1024x768 for seeded random data. "
        "Each may end in :dtype, and a shape in :0..999 for random ids.",
    ),
]
Chip = Annotated[
    str,
    Option(
        "--chip",
        metavar="CHIP",
        help="A name from `tpusim chips`, a TOML file or, for a topology, a SCALE-Sim .cfg.",
    ),
]
Dtype = Annotated[
    str | None,
    Option("--dtype", metavar="DTYPE", help="Cast the inputs: bf16, f32, e4m3, int8, int4, ..."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A parameter, such as bm=512. Repeatable."),
]
Cores = Annotated[int | None, Option(metavar="N", help="TensorCores to use; all by default.")]
NoFuse = Annotated[bool, Option("--no-fuse", help="Run each op of a graph as its own kernel.")]

_command = cache(typer.main.get_command)  # building it takes longer than a small command does


def exit_code(arguments: Sequence[str]) -> int:
    """Run one command line."""
    try:
        command = _command(app)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: show_error(f"warning: {message}")
            return command.main(list(arguments) or ["--help"], "tpusim", standalone_mode=False) or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        usage = " ".join(error.format_message().split()).rstrip(".")
        show_error(f"error: {usage} (see `{context.command_path if context else 'tpusim'} --help`)")
    except Error as error:
        show_error(f"error: {error}")
        return CHECK_FAILED if isinstance(error, CheckFailed) else BAD_INPUT
    except MemoryError:
        show_error("error: this computer ran out of memory; use smaller arrays, or --timing-only")
    except Exception:
        # Python would exit with 1, which a script would take for a failed check.
        show_error(f"{traceback.format_exc()}This is a bug in tpusim; please report it.")
        return OUR_FAULT
    return BAD_INPUT


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"tpusim {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run a TPU kernel with no TPU, and get the bits, the cycles, and why.

    Try: tpusim run matmul 1024x768 768x3072 --check
    """


@app.command()
def run(
    context: typer.Context,
    program: Program,
    inputs: Inputs = None,
    chip: Chip = "v5e",
    topology: Topology = None,
    dtype: Dtype = None,
    settings: Settings = None,
    check: Annotated[
        bool, Option("--check", help="Compare with NumPy; exit with 1 if that fails.")
    ] = False,
    timing_only: Annotated[
        bool, Option("--timing-only", help="Count cycles from the shapes alone.")
    ] = False,
    engine: Engine = "fast",
    precision: Precision = "default",
    cores: Cores = None,
    fuse: Fuse = None,
    no_fuse: NoFuse = False,
    donate: Donate = None,
    strict: Strict = False,
    profile: Annotated[
        bool, Option("--profile", help="Show the cycles of each source line.")
    ] = False,
    bundles: Annotated[
        bool, Option("--profile-bundles", help="The profile, with each line's first bundles.")
    ] = False,
    out: Annotated[Path | None, file_option("Save the output: .npy, .npz or .safetensors.")] = None,
    trace: Annotated[Path | None, file_option("Save a trace for Perfetto: .json.")] = None,
    html: Annotated[
        Path | None, file_option("Save a page with a timeline and advice: .html.")
    ] = None,
    window: Annotated[
        str | None,
        Option(metavar="START:STOP", help="The cycles that the page's slider steps through."),
    ] = None,
    compare_dtypes: Annotated[
        bool, Option("--compare-dtypes", help="Compare the error in bf16, FP8 and int8.")
    ] = False,
    vcd: Annotated[Path | None, file_option("Save a waveform of an MXU's PEs: .vcd.")] = None,
    animation: Annotated[
        Path | None, file_option("Save an animation of an MXU's PEs: .gif.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a program on a simulated chip, and report where the cycles went."""
    if is_topology(program):
        run_layers(context)
        return
    require_whole_chip(chip)

    from tpusim.cli.program_arguments import Job
    from tpusim.cli.run import Request, run_and_report

    options = dict(chip=chip, engine=engine, precision=precision, cores=cores, strict=strict)
    options |= graph_options(fuse, donate, no_fuse) | {"topology": topology}
    job = Job(program, inputs or [], settings or [], dtype, options)
    request = Request(
        job,
        check=check,
        timing_only=timing_only,
        profile=profile or bundles,
        profile_bundles=bundles,
        out=out,
        as_json=as_json,
        trace=trace,
        html=html,
        window=window,
        compare_dtypes=compare_dtypes,
        vcd=vcd,
        animation=animation,
    )
    if not run_and_report(request):
        raise typer.Exit(CHECK_FAILED)


@app.command()
def step(
    program: Program,
    inputs: Inputs = None,
    chip: Chip = "v5e",
    topology: Topology = None,
    dtype: Dtype = None,
    settings: Settings = None,
    precision: Precision = "default",
    cores: Cores = None,
    fuse: Fuse = None,
    no_fuse: NoFuse = False,
    donate: Donate = None,
    strict: Strict = False,
) -> None:
    """Step through a program, with commands from the terminal or a pipe. Type help for them."""
    if is_topology(program):
        raise Error(f"a topology has no program to step through; use `tpusim run {program}`")
    require_whole_chip(chip)

    from tpusim.cli.program_arguments import Job
    from tpusim.cli.step import step_through

    options = dict(chip=chip, precision=precision, cores=cores, strict=strict)
    options |= graph_options(fuse, donate, no_fuse) | {"topology": topology}
    if not step_through(Job(program, inputs or [], settings or [], dtype, options)):
        raise typer.Exit(BAD_INPUT)


app.command()(diff)
app.command()(tune)
app.command()(model)
app.command()(embed)
app.add_typer(pod.app, name="pod")
app.add_typer(fleet.app, name="fleet")


@app.command()
def chips(
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME_OR_FILE", help="Presets or TOML files to show in full."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the chips, or show a chip's figures and their sources."""
    from tpusim.chips import chip, preset_names
    from tpusim.report.chips import chip_dict, chip_list, chip_sheet

    require_whole_chip(*names or ())
    chosen = [chip(name) for name in names or preset_names()]
    if as_json:
        show_json([chip_dict(each) for each in chosen])
    elif names:
        show("\n\n".join(rendered(chip_sheet(each)) for each in chosen))
    else:
        show(rendered(chip_list(chosen)))
