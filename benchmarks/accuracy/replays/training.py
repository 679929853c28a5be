"""MaxText's training steps, with the choices that their recipes make. Nothing is fitted to them."""

from benchmarks.accuracy.replays.replay import Fields, PodReplay
from tpusim import Chip, pod

_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "vocab": "vocab_size",
    "seq": "max_position_embeddings",
}
_INPUT = "decoder_layer_input"
_SMALL = dict(offload=(_INPUT, "qkv_proj", "out_proj"))
_LARGE = dict(offload=(_INPUT, "qkv_proj"))

# From AI-Hypercomputer/tpu-recipes. A run takes the first recipe whose cells it has. Those for v6e
# have slices of two axes, and those for v7 of three.
RECIPES = (
    (dict(model="llama3.1-8b", axes=2), _SMALL),
    (dict(model="mistral-7b", axes=2), _SMALL),
    (dict(model="llama3.1-70b", topology="4x8"), _LARGE | dict(weight_dtype="bf16")),
    (dict(model="llama3.1-70b", axes=2), _LARGE),
    (dict(model="llama3.1-70b"), dict(keep=(_INPUT, "qkv_proj", "context"))),
    (
        dict(model="llama3.1-405b", axes=3, dtype="bf16"),
        dict(keep=("key_proj", "value_proj"), offload=(_INPUT, "mlpwo")),
    ),
    (dict(model="llama3.1-405b"), dict(offload=_INPUT)),
)


def simulated_step(row: Fields, chip: Chip | str, *, as_recipe: bool = True) -> pod.Step:
    """A recipe recomputes what it does not name, and takes a chip's whole batch in one pass.

    A run with no known recipe makes the fastest choices that fit.
    """
    config = {key: row[column] for column, key in _CONFIG_KEYS.items()} | {"model_type": "llama"}
    settings = dict(topology=row["topology"], batch=row["batch"], sequence=row["seq"])
    cells = {**row, "model": row["model"].lower(), "axes": row["topology"].count("x") + 1}
    recipe = next((choices for key, choices in RECIPES if key.items() <= cells.items()), None)
    if as_recipe and recipe:
        settings |= dict(recompute=True, offload=False, microbatch=row["batch"]) | recipe
    return pod.step(config, chip=chip, dtype=row["dtype"], **settings)


def training_step(row: Fields) -> PodReplay:
    return lambda chip: simulated_step(row, chip).seconds
