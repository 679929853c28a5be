"""Renders the HTML templates in `assets/`, which escape all that they are given.

A page extends `base.html`, and builds on the macros of `parts.html` and `tables.html`.
"""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from tpusim.errors import format_bytes
from tpusim.report import slice_summary, style, summary
from tpusim.report.bounds import bound_text
from tpusim.report.fused_graph import members_text

MAX_ROWS = 200  # of a table


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("tpusim.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(
        style=style,
        summary=summary,
        slice_summary=slice_summary,
        bound_text=bound_text,
        members=members_text,
        max_rows=MAX_ROWS,
    )
    templates.filters.update(
        bytes=format_bytes,
        count="{:,}".format,
        percent="{:.1%}".format,
        joules=style.energy_text,
        sentence=lambda text: text[:1].upper() + text[1:],
    )
    return templates
