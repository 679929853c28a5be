"""What bounds a run, in words, with remedies that its author has at hand."""

from tpusim.profiler.modules import folded_ops
from tpusim.report.text import Record, printable

# The cause, what helps a kernel of one's own, and what helps ops that the compiler tiles.
_BOUNDS = {
    "mxu": (
        "the MXUs. Streaming rows takes the most time,",
        "so only less work or padding, fewer passes, a dtype with a higher rate or a larger chip "
        "would help much.",
        "so only less work or padding, a lower precision, tpusim.quantize with 8-bit activations "
        "or a larger chip would help much.",
    ),
    "vector": (
        "the vector unit. Loads, stores and arithmetic outside the MXUs take the most time.",
        "Deeper tiles (a matmul's bk) and fewer casts would help.",
        "Fewer casts, transposes and elementwise ops would help.",
    ),
    "mxu_latency": (
        "MXU latency. The arrays spend longer loading weights, filling and draining than "
        "streaming.",
        "More rows in a tile (a matmul's bm) would help.",
        "More rows in each product, as from a larger batch, would help.",
    ),
    "scalar": (
        "control. Starting grid steps and copies takes the most time.",
        "Fewer, larger tiles would help.",
        "Fewer ops on larger arrays, and gathers of whole rows, would help.",
    ),
    "hbm_bandwidth": (
        "HBM bandwidth. The core waits for data, so move fewer bytes:",
        "narrower dtypes, or larger tiles if blocks are fetched more than once.",
        "narrower dtypes, or for weights, tpusim.quantize or a larger batch to share them.",
    ),
    "dma_latency": (
        "DMA latency. The core waits for copies while HBM has time to spare.",
        "More work in each grid step, or a larger problem, would hide the wait.",
        "Larger arrays, as from a larger batch, would hide the wait.",
    ),
    "sparsecore": (
        "the SparseCores. The TensorCores mostly wait for lookups or updates. `tpusim embed` says "
        "what bounds those, and a program with several batches overlaps them with its layers.",
        "",
        "",
    ),
    "interconnect": (
        "the interconnect. The chip mostly waits for other chips, and for the links to them.",
        "Sending in parts while computing on those that have come, or sending fewer bytes, would "
        "help.",
        "Fewer and narrower collectives, another sharding, more work for each chip, or a kernel "
        "that computes as it sends would help.",
    ),
    "sync_wait": (
        "synchronisation. The core waits for another core's signal.",
        "Signalling after smaller parts of the work, or sharing it more evenly, would let the "
        "cores overlap.",
        "",
    ),
}
BOUNDS = {bound: f"{cause} {remedy}".strip() for bound, (cause, remedy, _) in _BOUNDS.items()}


def bound_text(run: Record) -> str:
    """It follows the words "Bound by". It speaks of tiles only if the costliest op is a kernel."""
    bound, rows = run["bound"], run.get("ops", ())
    if bound not in _BOUNDS:
        return str(bound)
    cause, for_kernel, for_graph = _BOUNDS[bound]
    costliest = next(iter(folded_ops(rows)), None)
    words = [cause, for_graph if costliest and costliest["members"] else for_kernel]
    if bound == "hbm_bandwidth" and words[1] is for_graph and not run["flops"]:
        words[1] = "narrower dtypes, or fewer passes over the arrays."
    if bound == "hbm_bandwidth" and costliest and costliest["members"] and len(rows) > 1:
        words.append(_idle_hbm(run["hbm_utilization"]))
    if costliest and len(rows) > 1:
        share = costliest["cycles"] / max(run["cycles"], 1)
        words.append(f"The costliest op, at {share:.0%}, is {printable(costliest['label'])}.")
    return " ".join(filter(None, words))


def _idle_hbm(busy: float) -> str:
    """A graph's waits may be for copies within the chip, while its prefetches keep HBM at work."""
    return f"But HBM is busy only {busy:.0%} of the time, which limits the gain." * (busy < 0.5)
