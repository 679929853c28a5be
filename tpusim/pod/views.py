"""A collective on one screen, from the data of its `to_dict()`."""

from tpusim.errors import format_bytes
from tpusim.report.summary import Record, scaled


def seconds_text(seconds: float) -> str:
    """In ASCII, for any terminal."""
    return scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def headline(run: Record) -> str:
    return (
        f"{run['op']} of {format_bytes(run['bytes'])} on {run['chip']} {run['topology']}: "
        f"{seconds_text(run['seconds'])}"
    )


def collective_text(run: Record) -> str:
    wrapped = run["wrapped_axes"]
    wiring = f"wrapped on {', '.join(wrapped)}" if wrapped else "no wraparound"
    if run["cubes"]:
        wiring += f", {_counted(run['cubes'], 'cube')} on optical switches"
    rows = [
        ("slice", f"{_counted(run['chips'], 'chip')}, {wiring}"),
        ("groups", f"{run['groups']:,} of {_counted(run['group_chips'], 'chip')}, "
                   f"along {', '.join(run['axes']) or 'no axis'}"),
    ]  # fmt: skip
    if run["dead_cables"] or run["slow_cables"]:
        rows.append(("faults", f"{_counted(run['dead_cables'], 'dead cable')}, "
                               f"{run['slow_cables']:,} slow"))  # fmt: skip
    rows += [
        ("bound by", f"{run['bound']}: the busiest link works "
                     f"{seconds_text(run['bandwidth_seconds'])}, "
                     f"the hops alone take {seconds_text(run['latency_seconds'])}"),
        ("traffic", f"{format_bytes(run['link_bytes'])} on {_counted(run['links_used'], 'link')}"),
    ]  # fmt: skip
    for rank, link in enumerate(run["busiest_links"]):
        rows.append(("" if rank else "busiest", _link_text(link)))
    return "\n".join([headline(run), *(f"  {label:<10}{text}" for label, text in rows)])


def _link_text(link: Record) -> str:
    text = f"{link['link']:<12}{format_bytes(link['bytes']):>11}  {link['utilization']:4.0%} busy"
    if link["speed"] < 1:
        text += f", at {link['speed']:g} of its speed"
    return text if link["switch"] is None else f"{text}, through switch {link['switch']}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
