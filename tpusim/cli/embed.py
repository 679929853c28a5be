"""`tpusim embed`: what a batch of ids costs on the SparseCores."""

from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from tpusim.cli.options import AsJson, Engine, Plot
from tpusim.cli.scalesim import require_whole_chip
from tpusim.cli.sweep_options import report
from tpusim.cli.terminal import FIRST_RUN_NOTE, status
from tpusim.errors import Error
from tpusim.io.numerals import parse_number


def _whole(text: object) -> int:
    try:
        return int(parse_number(str(text), lambda: "", whole=True))
    except Error as error:
        raise BadParameter(str(error)) from None


def _number(words: str) -> Any:
    """An option that takes 1000000, 1,000,000 or 1e6."""
    return Option(metavar="N", parser=_whole, help=words)


def embed(
    context: Context,
    ids: Annotated[
        list[str],
        Argument(
            metavar="IDS",
            help="For each table: a.npy, a.npz[:key], a.csv[:column], uniform or zipf:1.1.",
        ),
    ],
    chip: Annotated[
        str, Option("--chip", metavar="CHIP", help="A name from `tpusim chips`, or a TOML file.")
    ] = "v5p",
    rows: Annotated[
        list[int] | None,
        _number(
            "Of the table; repeat it for each. By default the largest id + 1, or 1e6 if drawn."
        ),
    ] = None,
    width: Annotated[
        list[int] | None, _number("Of a row; repeat it for each. Default 128.")
    ] = None,
    dtype: Annotated[str, Option(metavar="f32|bf16", help="Of the tables.")] = "f32",
    bag_size: Annotated[
        int | None, _number("Cuts a flat list of ids into bags. By default 1, or 32 if drawn.")
    ] = None,
    padding: Annotated[int | None, _number("The id that fills short bags, such as -1.")] = None,
    bags: Annotated[int | None, _number("How many bags to draw. Default 4096.")] = None,
    stride: Annotated[int | None, _number("Draw only multiples of N.")] = None,
    seed: Annotated[int, _number("Seeds the drawn ids.")] = 0,
    sharding: Annotated[
        str, Option(metavar="mod|block|hash|replicated", help="Which core owns a row.")
    ] = "mod",
    hot_rows: Annotated[int, _number("Keep the N most used rows in SPMEM.")] = 0,
    deduplicate: Annotated[bool, Option(help="Fetch a row once for each core.")] = True,
    max_ids_per_partition: Annotated[int | None, _number("A limit on each table.")] = None,
    max_unique_ids_per_partition: Annotated[int | None, _number("A limit on each table.")] = None,
    minibatching: Annotated[bool, Option(help="Past a limit, split the batch, or refuse.")] = True,
    sparse_cores: Annotated[int | None, _number("SparseCores to use; all by default.")] = None,
    update: Annotated[
        str | None, Option(metavar="sgd|adagrad", help="Time the backward pass instead.")
    ] = None,
    compare: Annotated[
        bool, Option("--compare", help="Also time other shardings, hot rows and de-duplication.")
    ] = False,
    engine: Engine = "fast",
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Cost embedding lookups on the SparseCores, and find their hot spots.

    Try: tpusim embed uniform --stride 4 --compare
    """
    from tpusim.io.inputs import named_format
    from tpusim.runtime import embedding

    require_whole_chip(chip)
    # Every other option is the keyword of the same name.
    own = ("ids", "dtype", "as_json", "plot")
    keywords = {name: value for name, value in context.params.items() if name not in own}
    keywords.update(rows=rows or None, width=width or embedding.WIDTH)

    def simulate() -> embedding.Embedding:
        with status(f"simulating {FIRST_RUN_NOTE}"):
            return embedding.embed(*ids, dtype=named_format(dtype).dtype, **keywords)

    report(simulate, as_json, plot, dpi=110)
