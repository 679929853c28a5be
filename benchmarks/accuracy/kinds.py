"""The kinds of measurement: the columns that mark each, and the program that replays it."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.accuracy.replays import (
    assorted,
    pallas_kernels,
    pods,
    products,
    tiled_kernels,
    training,
    transformers,
    vector_programs,
)
from benchmarks.accuracy.replays.replay import Fields, PodReplay, Replay


@dataclass(frozen=True)
class Kind:
    name: str
    columns: str
    replay: Callable[[Fields], Replay | PodReplay]
    target: float | None = None  # for the mean absolute error
    mode: str = ""  # which of a file's rows it takes, by their `mode`
    dtypes: tuple[str, ...] = ("bf16",)
    pod_work: str = ""  # if it spans chips, what results call such work
    fits: tuple[str, ...] = ()  # if it spans chips, the figures that are fitted to it alone


def _tiled_matmul(row: Fields) -> Replay:
    """The tiled matmul of tokamax is its grouped one, with a single group."""
    if row["source"] != "openxla/tokamax":
        return tiled_kernels.matmul(row)
    return pallas_kernels.grouped_matmul({**row, "groups": 1, "group_sizes": (row["m"],)})


_FLOATS = ("bf16", "f32")
_ATTENTION, _GROUPED = "batch heads seq dim causal", "m k n groups group_sizes"
_LAYER = "model mode seq width hidden heads kv_heads dim activation qk_norm"
_MODEL = "model batch layers width hidden heads kv_heads vocab"

# A file is of the kind whose columns it has.
KINDS = (
    Kind("tiled matmul", "m k n bm bk bn", _tiled_matmul, 0.1),
    Kind("tiled vector kernel", "op m n bm bn", tiled_kernels.vector_kernel, 0.05),
    Kind("copy", "bytes", tiled_kernels.copy, 0.1),
    Kind("flash attention", f"{_ATTENTION} bq bk bk_inner", tiled_kernels.flash_attention, 0.12),
    Kind("paged attention", "batch heads kv_heads dim length", pallas_kernels.paged_attention, 0.2),
    Kind(
        "tiled grouped matmul", f"{_GROUPED} bm bk bn buffers", pallas_kernels.grouped_matmul, 0.1
    ),
    Kind("compiled grouped matmul", _GROUPED, pallas_kernels.grouped_matmul),
    Kind("compiled matmul", "m k n", products.matmul, 0.12, dtypes=_FLOATS),
    Kind("gated unit", "rows k n activation", products.gated_unit, dtypes=_FLOATS),
    Kind("feed-forward block", "kind tokens width hidden", products.feed_forward, 0.12),
    Kind(
        "elementwise op or norm", "op shape", vector_programs.vector_program, 0.15, dtypes=_FLOATS
    ),
    Kind("compiled attention", _ATTENTION, transformers.attention, 0.25, dtypes=_FLOATS),
    Kind("decode layer", _LAYER, transformers.decoder_layer, 0.04, mode="decode"),
    Kind("prefill layer", _LAYER, transformers.decoder_layer, 0.08, mode="prefill"),
    Kind("whole model", f"{_MODEL} seq", transformers.language_model, 0.12),
    Kind("assorted op or model", "op shape cycles", assorted.op_or_model, dtypes=_FLOATS),
    Kind(
        "collective", "topology op group concurrent bytes", pods.collective, 0.08,
        dtypes=_FLOATS, pod_work="collectives", fits=("ici_launch_seconds",),
    ),
    Kind(
        "sharded matmul", "topology m k n data tensor op", pods.sharded_matmul,
        pod_work="sharded matmuls",
    ),
    Kind(
        "training step", f"topology {_MODEL} seq", training.training_step, 0.1,
        dtypes=("bf16", "fp8"), pod_work="training steps",
    ),
    Kind(
        "decode step on a pod", f"topology {_MODEL} data tensor context", pods.decode_step,
        pod_work="sharded decode steps",
    ),
)  # fmt: skip
