"""How a transformer's blocks differ: which have a sliding window, and which have experts."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tpusim.errors import Error
from tpusim.ir.source_locations import warn
from tpusim.pod.planner.config_values import flag_in, size_in
from tpusim.pod.planner.families import Family

MAX_LAYERS = 512

Keys = Mapping[str, object]


class Block(NamedTuple):
    window: int | None = None  # how many keys a query sees, its own included
    has_experts: bool = False

    def within(self, sequence: int) -> "Block":
        """A window that holds the whole sequence is none."""
        return self._replace(window=None) if self.window and self.window >= sequence else self


def _before_max(layer: int, config: Keys) -> bool:
    return layer < size_in(config, "max_window_layers", least=0)


# Whether a layer has the window, where the config has no `layer_types`.
PATTERNS: dict[str, Callable[[int, Keys], bool]] = {
    "all": lambda layer, config: True,
    "alternate": lambda layer, config: layer % 2 == 0,
    "periodic": lambda layer, config: (layer + 1) % size_in(config, "sliding_window_pattern") > 0,
    "last": lambda layer, config: not _before_max(layer, config),
    "first alternate": lambda layer, config: layer % 2 == 0 and _before_max(layer, config),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def blocks_of(layers: int, config: Keys, family: Family) -> tuple[Block, ...]:
    if layers > MAX_LAYERS:
        raise Error(f"the model has {layers:,} layers; keep to {MAX_LAYERS}")
    if family.post_norms and flag_in(config, "use_bidirectional_attention", False):
        raise Error("use_bidirectional_attention is true, and steps are causal; remove it")
    windows, sparse = _windows(layers, config, family), _sparse(layers, config, family)
    return tuple(Block(x, n in sparse) for n, x in enumerate(windows))


def _window(config: Keys, family: Family) -> int | None:
    """transformers writes a window of 0 where there is none."""
    is_off = "use_sliding_window" in family.defaults and not flag_in(
        config, "use_sliding_window", False
    )
    if is_off or not (given := config.get("sliding_window")):
        return None
    if not family.slides:
        warn("sliding_window is ignored, since this model_type has none; make it mistral for one")
    elif isinstance(given, int) and given < 0:
        warn(f"sliding_window is {given}, which is taken as no window; make it null")
    else:
        return size_in(config, "sliding_window")
    return None


def _windows(layers: int, config: Keys, family: Family) -> list[int | None]:
    window, types = _window(config, family), config.get("layer_types")
    if not (window and family.slides):
        return [None] * layers
    if types is None or family.slides == "all":
        return [window if PATTERNS[family.slides](n, config) else None for n in range(layers)]
    listed = types if isinstance(types, list | tuple) else []
    if len(listed) < layers or any(each not in _LAYER_TYPES for each in listed):
        choices = " or ".join(_LAYER_TYPES)
        raise Error(f"layer_types is {types!r:.40}; give {choices} for each of {layers} layers")
    return [window if each == "sliding_attention" else None for each in listed[:layers]]


def _sparse(layers: int, config: Keys, family: Family) -> list[int]:
    """The layers that have experts."""
    if "decoder_sparse_step" not in family.defaults:
        return list(range(layers)) if "num_experts" in family.defaults else []
    step, dense = size_in(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list | tuple) or not all(isinstance(x, int) for x in dense):
        raise Error(f"mlp_only_layers is {dense!r:.40}; give a list of layers' numbers")
    return [layer for layer in range(step - 1, layers, step) if layer not in dense]
