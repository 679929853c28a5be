"""`tpusim pod`."""

import typer

app = typer.Typer(rich_markup_mode=None, help="Many chips: collectives and sharding plans.")
