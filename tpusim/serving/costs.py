"""Simulates each phase of a model at each point of a sweep, and gives the figures for JSON."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import product
from operator import or_
from typing import Any
from warnings import catch_warnings, filterwarnings

from tpusim.chips import Chip
from tpusim.chips import chip as chip_with
from tpusim.compiler.graph.hbm_overflow import OutOfHbm
from tpusim.errors import Error, prefixing_errors
from tpusim.ir import Value, ops
from tpusim.ir.source_locations import warn
from tpusim.profiler.modules import costliest_layers
from tpusim.quantizer.quantize import with_recipe
from tpusim.quantizer.recipe import Recipe
from tpusim.runtime.compiled import Compiled, compile_for
from tpusim.runtime.options import check_options
from tpusim.runtime.run import execute
from tpusim.serving.attention import use_flash_attention
from tpusim.serving.checkpoints import Checkpoint, quietly
from tpusim.serving.phases import Phase, Server, Workload
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.tuner.workers import ExecutorLike, Workers

Record = dict[str, Any]

FORMAT = 1
MAX_POINTS = 1024

_DEFAULT_TOKENS, _DEFAULT_NEW_TOKENS = 512, 128
_ENDLESS_HBM_BYTES = 1 << 50


@dataclass(frozen=True)
class Point:
    chip: Chip
    batch: int
    recipe: Recipe


def study(
    checkpoint: Checkpoint,
    chips: Sequence[Chip],
    batches: Sequence[int],
    recipes: Sequence[Recipe],
    workload: Workload,
    executor: ExecutorLike = None,
) -> Record:
    """Every combination. Those of one batch size run together, since they share their exports."""
    points = [Point(chip, n, recipe) for n, recipe, chip in product(batches, recipes, chips)]
    if len(points) > MAX_POINTS:
        raise Error(f"that is {len(points):,} points, and the most is {MAX_POINTS:,}; sweep fewer")
    server = _server(checkpoint, workload)
    tasks = ((x, partial(cost_at, checkpoint, workload, x)) for x in points)
    found = dict(Workers(executor, None).run(tasks))
    order = product(chips, recipes, batches)
    return {
        "format": FORMAT,
        "model": checkpoint.name,
        "architecture": type(server.model).__name__,
        "parameters": server.model.num_parameters(),
        "input": server.model.main_input_name,
        "input_shape": list(server.prompt(1)[server.model.main_input_name].shape[1:]),
        "tokens": workload.tokens,
        "new_tokens": workload.new_tokens if server.generates else None,
        "points": [found[Point(chip, n, recipe)] for chip, recipe, n in order],
    }


def workload_for(checkpoint: Checkpoint, tokens: int | None, new_tokens: int | None) -> Workload:
    """The defaults are cut to the model's context."""
    model = checkpoint.without_weights()
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 1 << 30
    places = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(places, "padding_idx", None)) is not None:
        context -= padding + 1  # RoBERTa's positions start there
    grows = model.can_generate() and not model.config.is_encoder_decoder
    new_tokens = new_tokens or max(min(_DEFAULT_NEW_TOKENS, context // 2), 1)
    longest = max(context - new_tokens * grows, 1)
    if tokens and tokens > longest:
        given = f"{tokens:,}" + f" and {new_tokens:,} new ones" * grows
        warn(f"{checkpoint.name} was made for at most {context:,} tokens, and is given {given}")
    return Workload(tokens or min(_DEFAULT_TOKENS, longest), new_tokens)


def cost_at(checkpoint: Checkpoint, workload: Workload, point: Point) -> Record:
    server, recipe = _server(checkpoint, workload), point.recipe
    with prefixing_errors(checkpoint.name), quietly(), catch_warnings():
        filterwarnings("ignore", ".*the dots inside the kernel")  # our own flash attention
        phases = {name: _cost_of(x, point) for name, x in _phases(server, point.batch).items()}
    first, last = next(iter(phases.values())), next(reversed(phases.values()))
    rates = {
        "latency_seconds": first["seconds"],
        "inputs_per_second": point.batch / last["seconds"],
    }
    if server.generates:
        rates = {
            "time_to_first_token_seconds": first["seconds"],
            "seconds_per_token": last["seconds"],
            "tokens_per_second": point.batch / last["seconds"],
        }
    # Every weight stays in HBM, though a phase may not read it, as decode does not an encoder's.
    weights = sum(reduce(or_, (phase.pop("weights") for phase in phases.values())).values())
    needed = weights + max(x["hbm_bytes"] - x["weight_bytes"] for x in phases.values())
    return {
        "chip": point.chip.name,
        "batch": point.batch,
        **formats_of(recipe),
        "block": recipe.block,
        "keep": list(recipe.keep),
        **rates,
        "hbm_bytes": needed,
        "hbm_limit_bytes": point.chip.hbm_bytes,
        "fits": needed <= point.chip.hbm_bytes,
        "weight_bytes": weights,
        "kv_cache_bytes": last["cache_bytes"],
        "phases": phases,
    }


def formats_of(recipe: Recipe) -> Record:
    """What is not quantised is in the model's own bf16."""
    return {name: str(getattr(recipe, name) or "bf16") for name in ("weights", "activations")}


@lru_cache(maxsize=1)
def _server(checkpoint: Checkpoint, workload: Workload) -> Server:
    with quietly():
        use_flash_attention(model := checkpoint.without_weights())
    return Server(model, workload)


_phases: Callable[[Server, int], dict[str, Phase]] = lru_cache(maxsize=1)(Server.phases)


def _cost_of(phase: Phase, point: Point) -> Record:
    """A phase that does not fit is timed as if the chip had the memory."""
    found = _simulated(phase, point, chip_with(point.chip, hbm_bytes=_ENDLESS_HBM_BYTES))
    if found["weight_bytes"] + found["cache_bytes"] < point.chip.hbm_bytes < found["hbm_bytes"]:
        with suppress(OutOfHbm):  # the compiler may compute some arrays twice, to save room
            return _simulated(phase, point, point.chip)
    return found


def _simulated(phase: Phase, point: Point, chip: Chip) -> Record:
    program, args = flat_program(with_recipe(phase.program, point.recipe), phase.arguments)
    arrays, options = admit_arguments(args), check_options(chip, donate=phase.donate)
    compiled = compile_for(program, arrays, options)
    run = replace(execute(compiled, arrays, options), chip=point.chip).to_dict()
    lowered = compiled._lowered
    stored = (op for op in lowered.region.walk() if isinstance(op, ops.Weight))
    weights = Counter[str]()
    for op in stored:
        weights[op.name] += _stored_bytes(compiled, [op.result])
    figures = ("seconds", "cycles", "flops", "utilization", "hbm_utilization", "bound", "breakdown")
    return {
        **{name: run[name] for name in (*figures, "accuracy")},
        "kernels": len(run["kernels"]),
        "hbm_bytes": compiled.memory["HBM"],
        "weights": weights,
        "weight_bytes": weights.total(),
        "cache_bytes": _stored_bytes(compiled, lowered.donated),
        "layers": costliest_layers(run["ops"]),
    }


def _stored_bytes(compiled: Compiled, values: Iterable[Value]) -> int:
    """With their padding."""
    places = compiled._lowered.plan.places
    return sum(live.size_bytes for live in {places[x].live for x in values if x in places})
