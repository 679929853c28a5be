"""`tpusim run topology.csv`: the layers of a SCALE-Sim topology."""

import typer

from tpusim.cli.terminal import FIRST_RUN_NOTE, show, show_json, status
from tpusim.errors import Error
from tpusim.importers.scalesim import is_config

_ALWAYS = ("program", "chip", "as_json", "timing_only")
_FOR_A_WHOLE_CHIP = ("dtype", "engine", "precision", "cores")


def require_whole_chip(*chips: str) -> None:
    for chip in filter(is_config, chips):
        raise Error(
            f"{chip} is a SCALE-Sim config, a bare array that runs only topologies, as in `tpusim "
            f"run layers.csv --chip {chip}`; use a name from `tpusim chips`, or a TOML file"
        )


def run_layers(context: typer.Context) -> None:
    """Run the topology that the arguments of `run` name, and print its report."""
    values, options = context.params, {}
    for parameter in context.command.params:
        name, flag = str(parameter.name), parameter.opts[0]
        if name in _ALWAYS or values[name] in (parameter.default, (), []):
            continue
        if name == "inputs":
            given = values[name][0]
            fix = f"write --chip {given}" if is_config(given) else f"leave out {given}"
            raise Error(f"a topology takes no inputs, since its rows give the shapes; {fix}")
        if name == "topology":
            raise Error(
                "SCALE-Sim's layers run on one chip, and not on a slice; leave out --topology"
            )
        if name not in _FOR_A_WHOLE_CHIP:
            raise Error(
                f"{flag} does not apply to a topology, whose layers are only timed; leave it out, "
                "or run one layer as a program, such as matmul"
            )
        if is_config(values["chip"]):
            raise Error(f"{flag} does not apply to a bare array; leave it out, or use --chip v5e")
        options[name] = values[name]

    from tpusim.importers.scalesim.run_topology import run_topology
    from tpusim.io.inputs import named_format

    if "dtype" in options:
        options["dtype"] = named_format(options["dtype"]).dtype
    with status(f"simulating {FIRST_RUN_NOTE}"):
        result = run_topology(values["program"], chip=values["chip"], **options)
    if values["as_json"]:
        show_json(result.to_dict())
    else:
        show(str(result))
