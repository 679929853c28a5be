"""The colours and the wording that the page, the notebook card and the figure share."""

from tpusim.report import text
from tpusim.report.text import Record, joules_text, scaled, seconds_text

INK, MUTED, PAPER = "#1d2733", "#5d6b7c", "#f3f5f8"
COLOURS = {
    "compute": "#2e9e5b",
    "memory": "#2f7ed8",
    "communication": "#f0922b",
    "idle": "#dc4b45",
    "step": "#94a0b0",
}
CAUSE_COLOURS = {
    "mxu": COLOURS["compute"],
    "vector": "#6cc08b",
    "mxu_latency": "#b0ddbf",
    "scalar": COLOURS["step"],
    "dma_wait": COLOURS["idle"],
    "sync_wait": COLOURS["communication"],
}
# Of a PE. Two shades tell one launch of rows from the next, and one tile of weights from the next.
PE_COLOURS = {
    "rows": ("#2e9e5b", "#1f7a44"),
    "weights": ("#a9cbf1", "#7fb0e8"),
    "shadow": ("#9673cd", "#7a54b8"),
    "results": (COLOURS["communication"],),
}
# Of the costliest ops, in order. Each is dark enough for white text.
OP_COLOURS = (
    "#4453c4",
    "#c9601b",
    "#0f8b8d",
    "#b5378f",
    "#8a7a10",
    "#7a54b8",
    "#96492f",
    "#3d7a2a",
)
OTHER_OPS, MODULES = "#7c8898", "#56657a"
# The name and the colour of each component of the energy.
COMPONENTS = {
    "macs": ("MACs", COLOURS["compute"]),
    "vector": ("Vector ops", "#6cc08b"),
    "vmem": ("VMEM", "#8fbcec"),
    "cmem": ("CMEM", "#5f9de2"),
    "hbm": ("HBM", COLOURS["memory"]),
    "static": ("Static", COLOURS["step"]),
}


def title(run: Record) -> str:
    return f"{text.title(run)} on {text.machine(run)}"


def time_text(seconds: float) -> str:
    return seconds_text(seconds).replace("u", "µ")


def energy_text(joules: float) -> str:
    return joules_text(joules).replace("u", "µ")


def amount_text(amount: float, unit: str = "") -> str:
    prefixes = ("", "k", "M", "G", "T", "P")
    return scaled(float(f"{amount:.3g}"), tuple(prefix + unit for prefix in prefixes)).rstrip()


def rate_text(rate: float, unit: str) -> str:
    return amount_text(rate, f"{unit}/s")
