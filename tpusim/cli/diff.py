"""`tpusim diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tpusim.cli.options import AsJson
from tpusim.cli.terminal import show, show_json


def diff(
    before: Annotated[Path, Argument(metavar="BEFORE", help="What `tpusim run --json` printed.")],
    after: Annotated[Path, Argument(metavar="AFTER", help="The same, after the change.")],
    as_json: AsJson = False,
) -> None:
    """Show what a change bought: two saved runs side by side, by cause, op and line."""
    from tpusim.runtime import result_diff

    found = result_diff.diff(before, after)
    if as_json:
        show_json(found.to_dict())
    else:
        show(str(found))
