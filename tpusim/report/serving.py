"""What a model costs to serve, as text. It renders the data that `tpusim model --json` prints."""

import math
from collections.abc import Sequence

from tpusim.errors import format_bytes
from tpusim.report.text import (
    WIDTH,
    Record,
    aligned,
    elided,
    labelled,
    number_text,
    paragraph,
    printable,
    scaled,
    seconds_text,
)

MAX_LAYERS = 6

# What bounds a phase: in a word, in full, and what a server could change.
BOUNDS = {
    "mxu": ("MXUs", "the MXUs", "8-bit activations or a larger chip would help"),
    "vector": ("VPU", "the vector unit", "the costliest layers show where"),
    "mxu_latency": ("MXU fill", "loading weights into the MXUs", "a larger batch would share that"),
    "scalar": ("control", "control", "a larger batch would share that"),
    "hbm_bandwidth": ("HBM", "HBM bandwidth", "narrower weights or a larger batch would help"),
    "dma_latency": ("DMAs", "the latency of copies", "a larger batch would hide it"),
    "sync_wait": ("sync", "waits for another core", "a larger batch would hide them"),
}


def report(study: Record) -> str:
    points = study["points"]
    sections = [[paragraph(f"{title(study)}: {workload(study)}")]]
    if len(points) == 1:
        sections += _in_full(points[0])
    else:
        sections += [aligned(sweep_table(points), name_width=0), _choices(points)]
    sections.append([paragraph(sentence) for sentence in accuracies(points)])
    if verdict := study.get("check"):
        sections.append([line for pair in check_lines(verdict) for line in labelled(*pair)])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def title(study: Record) -> str:
    count = scaled(float(f"{study['parameters']:.3g}"), ("", "k", "M", "B", "T")).replace(" ", "")
    return f"{printable(study['model'])} ({study['architecture']}, {count} parameters)"


def workload(study: Record) -> str:
    sizes = "x".join(map(str, study["input_shape"]))
    inputs = f"{study['input']} of {sizes}"
    if study["input"] == "input_ids":
        tokens = f"{study['tokens']:,} token{'s' * (study['tokens'] > 1)}"
        inputs = f"{'prompts' if study['new_tokens'] else 'inputs'} of {tokens}"
    more = study["new_tokens"] and f", with a KV cache for {study['new_tokens']:,} new tokens"
    return inputs + (more or "")


def format_of(point: Record) -> str:
    """Such as `int8` for weights alone, or `int8/int8` with the activations."""
    return str(point["weights"] + f"/{point['activations']}" * (point["activations"] != "bf16"))


def setting(point: Record) -> str:
    return f"{point['chip']}, batch {point['batch']:,}, {format_of(point)}"


def latency(point: Record) -> float:
    """Of one token, or of a forward pass."""
    return float(point.get("seconds_per_token") or point["latency_seconds"])


def throughput(point: Record) -> float:
    return float(point.get("tokens_per_second") or point["inputs_per_second"])


def figures(point: Record) -> list[tuple[str, str]]:
    rate, step = number_text(throughput(point)), seconds_text(latency(point))
    if "decode" not in point["phases"]:
        return [("Forward pass", f"{step}, {rate} inputs a second"), ("HBM", memory(point))]
    each = f", and {number_text(1 / latency(point))} for each sequence" * (point["batch"] > 1)
    return [
        ("First token", seconds_text(point["time_to_first_token_seconds"])),
        ("Decode", f"{rate} tokens a second{each}; {step} a step"),
        ("HBM", memory(point)),
    ]


def memory(point: Record) -> str:
    needed, limit, cache = point["hbm_bytes"], point["hbm_limit_bytes"], point["kv_cache_bytes"]
    parts = f"weights {format_bytes(point['weight_bytes'])}"
    parts += f", KV cache {format_bytes(cache)}" * bool(cache)
    words = f"{format_bytes(needed)} of {format_bytes(limit)} ({parts})"
    if point["fits"]:
        return f"it fits: {words}"
    smaller = "a smaller batch" if point["weight_bytes"] < 0.9 * limit else "narrower --weights"
    return (
        f"it does not fit: {words}. These times are for a chip with enough. Try {smaller}, "
        f"another --chip, or at least {math.ceil(needed / limit)} chips"
    )


def bound_text(phase: Record) -> str:
    _, cause, remedy = BOUNDS[phase["bound"]]
    if phase["bound"] == "hbm_bandwidth" and 2 * phase["cache_bytes"] > phase["weight_bytes"]:
        remedy = "the KV cache is much of it, so fewer tokens or a chip with more would help"
    return (
        f"bound by {cause}; {remedy}. The MXUs are at {phase['utilization']:.1%} of their peak, "
        f"and HBM is busy {phase['hbm_utilization']:.0%} of the time"
    )


def layer_rows(phase: Record) -> list[tuple[str, ...]]:
    """With their heading."""
    rows = [("Costliest layers", "Layers", "Time", "Share", "HBM")]
    for layer in phase["layers"]:
        share = layer["cycles"] / phase["cycles"]
        cells = seconds_text(share * phase["seconds"]), f"{share:.1%}"
        rows.append((layer["name"], str(layer["count"]), *cells, format_bytes(layer["hbm_bytes"])))
    return list(rows)


def sweep_table(points: Sequence[Record]) -> list[tuple[str, ...]]:
    """With its heading. A point that does not fit has a star."""
    generates = "decode" in points[0]["phases"]
    times = ("First token", "Step", "Tokens/s") if generates else ("Latency", "Inputs/s")
    rows = [("Chip", "Format", "Batch", *times, "HBM", "Bound by")]
    for point in points:
        phases = point["phases"].values()
        rows.append(
            (
                printable(point["chip"]),
                format_of(point),
                f"{point['batch']:,}",
                *(seconds_text(float(f"{phase['seconds']:.3g}")) for phase in phases),
                number_text(throughput(point)),
                "*" * (not point["fits"]) + f"{number_text(point['hbm_bytes'] / 2**30)} GiB",
                ", ".join(BOUNDS[phase["bound"]][0] for phase in phases),
            )
        )
    return rows


def choices(points: Sequence[Record]) -> list[tuple[str, str]]:
    fitting = [point for point in points if point["fits"]]
    found = [("*", "does not fit; its times are for a chip with enough HBM")] * (fitting != points)
    unit = "tokens" if "decode" in points[0]["phases"] else "inputs"
    if fitting:
        quickest, busiest = min(fitting, key=latency), max(fitting, key=throughput)
        found.append(("Quickest", f"{setting(quickest)}: {seconds_text(latency(quickest))} a step"))
        found.append(
            ("Most work", f"{setting(busiest)}: {number_text(throughput(busiest))} {unit} a second")
        )
    return found


def accuracies(points: Sequence[Record]) -> list[str]:
    said = (phase["accuracy"] for point in points for phase in point["phases"].values())
    return [f"{sentence}." for sentence in dict.fromkeys(said)]


def check_lines(verdict: Record) -> list[tuple[str, str]]:
    def listed(errors: Record) -> str:
        return " and ".join(f"{error:.2g} in {phase}" for phase, error in errors.items())

    words = (
        f"{'passed' if verdict['ok'] else 'FAILED'}: in float32, on a random input, the result is "
        f"off PyTorch's by {listed(verdict['errors'])}, as a share of its largest value; "
        f"{verdict['tolerance']:g} is allowed"
    )
    narrow = ((f"In {format_of(x)}", f"off by {listed(x['errors'])}") for x in verdict["formats"])
    return [("Check", words), *narrow]


def _in_full(point: Record) -> list[list[str]]:
    pairs = [("Setting", printable(setting(point))), *figures(point)]
    sections = [[line for pair in pairs for line in labelled(*pair)]]
    for name, phase in point["phases"].items():
        heading, *rows = layer_rows(phase)[: MAX_LAYERS + 1]
        cells = aligned([("", *row[1:]) for row in (heading, *rows)])
        room = WIDTH - 2 - len(cells[0])
        names = (elided(row[0], room).ljust(room) for row in (heading, *rows))
        table = [f"  {name}{line}" for name, line in zip(names, cells, strict=True)]
        sections.append([*labelled(name.capitalize(), bound_text(phase)), *table])
    return sections


def _choices(points: Sequence[Record]) -> list[str]:
    return [line for label, words in choices(points) for line in labelled(label, printable(words))]
