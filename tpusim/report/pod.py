"""Collectives, runs, steps and plans on one screen, from the data of their `to_dict()`."""

from collections import defaultdict
from collections.abc import Sequence

from tpusim.errors import format_bytes
from tpusim.report.text import Record, aligned, scaled, seconds_text

MAX_LISTED = 10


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
                     f"the launch and the hops take {seconds_text(run['latency_seconds'])}"),
        ("traffic", f"{format_bytes(run['link_bytes'])} on {_counted(run['links_used'], 'link')}"),
    ]  # fmt: skip
    for rank, link in enumerate(run["busiest_links"]):
        rows.append(("" if rank else "busiest", _link_text(link)))
    return _sheet(headline(run), rows)


def run_text(run: Record) -> str:
    title = f"{_slice_text(run)}: {_speed_text(run)}"
    rows = [*_common_rows(run), ("HBM", f"{format_bytes(run['hbm_bytes'])} on each chip")]
    rows.append(("results", "  ".join(f"[{spec}]" for spec in run["out_specs"][:MAX_LISTED])))
    rows += _labelled("links", _collective_lines(run["collectives"]))
    gathered = [f"{name} has no rule, so every chip runs all of it" for name in run["unsharded"]]
    return _sheet(title, rows + _labelled("gathered", gathered))


def step_text(step: Record) -> str:
    title = f"{_model_text(step)} on {_slice_text(step)}: {_speed_text(step)}"
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in step["memory"].items())
    is_whole = _recomputed_text(step) == "yes"
    choices = {"recompute": [] if is_whole else _recomputed(step), "offload": step["offload"]}
    rows = [
        *_common_rows(step),
        ("batch", f"{_batch_text(step)}, {step['tokens_per_second']:,.0f} tokens/s"),
        ("passes", f"{step['microbatches']:,} of {_counted(step['microbatch'], 'sequence')}"
                   + ", with each layer recomputed" * is_whole),
        *((label, ", ".join(names)) for label, names in choices.items() if names),
        ("HBM", _memory_text(step["hbm_bytes"], step["hbm_limit_bytes"])),
        ("", parts),
    ]  # fmt: skip
    if step["host_bytes"]:
        rows.append(("host", _memory_text(step["host_bytes"], step["host_limit_bytes"])))
    return _sheet(title, rows)


def _memory_text(used_bytes: int, limit_bytes: int) -> str:
    verdict = ": DOES NOT FIT" * (used_bytes > limit_bytes)
    return f"{format_bytes(used_bytes)} of {format_bytes(limit_bytes)}{verdict}"


def _recomputed(step: Record) -> list[str]:
    return [name for name, place in step["activations"].items() if place == "recompute"]


def _recomputed_text(step: Record) -> str:
    """All that can be is everything but a layer's input."""
    names = _recomputed(step)
    if len(names) == len(step["activations"]) - 1:
        return "yes"
    return "+".join(names) if 0 < len(names) <= 2 else f"{len(names)} kinds" if names else "no"


def _offloaded_text(step: Record) -> str:
    activations = sum(place == "offload" for place in step["activations"].values())
    names = ["activations"] * bool(activations) + step["offload"][activations:]
    return "+".join(names) or "no"


def plan_title(plan: Record) -> str:
    best = plan["steps"][0]
    return f"{_model_text(best)} on {_slice_text(best)}, {_batch_text(best)}"


def plan_text(plan: Record, most: int) -> str:
    steps, best = plan["steps"], plan["steps"][0]
    axes = [axis for axis in best["mesh"] if any(step["mesh"][axis] > 1 for step in steps)]
    offloads = any(step["offload"] for step in steps[:most])
    heading = [*axes, "passes", "recompute", *["offload"] * offloads]
    heading += ["step", "of peak", "HBM", "links", "bubble"]
    table = [heading] + [
        [
            *(str(step["mesh"][axis]) for axis in axes),
            f"{step['microbatches']}x{step['microbatch']}",
            _recomputed_text(step),
            *[_offloaded_text(step)] * offloads,
            seconds_text(step["seconds"]),
            f"{step['utilization']:.1%}",
            format_bytes(step["hbm_bytes"]),
            *(f"{step['breakdown'][c] / step['seconds']:.0%}" for c in ("communication", "bubble")),
        ]
        for step in steps[:most]
    ]
    return "\n".join([
        plan_title(plan),
        *aligned(table),
        f"{len(table) - 1} shown of the {_counted(len(steps), 'layout')} that fit in HBM; "
        f"{len(plan['too_large']):,} do not",
    ])  # fmt: skip


def mesh_text(mesh: Record) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1) or "one chip"


def _sheet(title: str, rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join([title, *(f"  {label:<10}{text}" for label, text in rows)])


def _labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    more = [f"and {len(lines) - MAX_LISTED:,} more"] * (len(lines) > MAX_LISTED)
    return [("" if n else label, line) for n, line in enumerate([*lines[:MAX_LISTED], *more])]


def _common_rows(run: Record) -> list[tuple[str, str]]:
    axes = (f"{axis} {run['mesh'][axis]} along {at}" for axis, at in run["placement"].items())
    names = {"communication": "waiting for links", "host": "waiting for the host"}
    times = (
        f"{names.get(cause, cause)} {seconds_text(seconds)}"
        for cause, seconds in run["breakdown"].items()
        if seconds > 1e-9 * run["seconds"]
    )
    return [("mesh", "; ".join(axes) or "one chip"), ("time", ", ".join(times) or "none")]


def _collective_lines(collectives: Sequence[Record]) -> list[str]:
    """Those that are alike share a line, and the longest come first."""
    alike: dict[str, list[float]] = defaultdict(list)
    for each in collectives:
        text = f"{each['op']} of {format_bytes(each['bytes'])} over {'+'.join(each['axes'])}"
        alike[text + f" at {each['source']}" * bool(each["source"])].append(each["seconds"])
    return [
        f"{len(times)} x " * (len(times) > 1) + f"{text}: {seconds_text(sum(times))}"
        for text, times in sorted(alike.items(), key=lambda item: -sum(item[1]))
    ]


def _slice_text(run: Record) -> str:
    return f"{run['chip']} {run['topology']}"


def _speed_text(run: Record) -> str:
    return f"{seconds_text(run['seconds'])}, {run['utilization']:.1%} of the MXUs' peak"


def _model_text(step: Record) -> str:
    count, note = scaled(step["parameters"] / 1e6, ("M", "B", "T")), step["dtype"] == "fp8"
    return f"{step['model']} of {count} parameters{' in FP8' * note}"


def _batch_text(step: Record) -> str:
    return f"{_counted(step['batch'], 'sequence')} of {_counted(step['sequence'], 'token')}"


def _link_text(link: Record) -> str:
    text = f"{link['link']:<12}{format_bytes(link['bytes']):>11}  {link['utilization']:4.0%} busy"
    if link["speed"] < 1:
        text += f", at {link['speed']:g} of its speed"
    return text if link["switch"] is None else f"{text}, through switch {link['switch']}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
