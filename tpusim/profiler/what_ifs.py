"""The changes that advice tries, other than tiles. The program's author can make each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tpusim.chips import Chip, chip
from tpusim.chips.mxu_formats import SPEEDUPS
from tpusim.errors import Error
from tpusim.memory.layout import LANES
from tpusim.numerics.formats import BF16, E4M3, E5M2, F32, INT8, Format
from tpusim.profiler.modules import grouped
from tpusim.profiler.op_rows import shape_of
from tpusim.profiler.trials import Change, Input, Runner, Timed

_CHECK = "This changes the values, so validate it."
_BUSY = 0.25  # a unit that is busy for less of the run is not worth relieving
_WELL_USED = 0.6  # MXUs that are used more than this gain little from a larger batch
_MUCH_PADDING = 1.2
_MAX_BATCH_GUESSES = 3


class WhatIf(NamedTuple):
    title: str
    note: str
    change: Change


def what_ifs(
    runner: Runner, base: Timed, machine: Chip, cores: int, precision: str
) -> Iterator[WhatIf]:
    """The likeliest come first, since a large program has few trials."""
    if precision != "default":
        yield WhatIf('precision="default"', _CHECK, Change(options={"precision": "default"}))
    if cores < machine.cores:
        change = Change(options={"cores": machine.cores})
        yield WhatIf(f"cores={machine.cores}", f"The run used {cores}.", change)
    yield from _donation(runner.inputs, base)
    if runner.has_f32_module:
        yield WhatIf("model.to(torch.bfloat16)", _CHECK, Change(dtype=BF16, narrows_module=True))
    elif F32 in runner.formats:
        yield WhatIf("Storing the inputs as bf16", _CHECK, Change(dtype=BF16))
    if "out_dtype" in runner.keywords:
        yield WhatIf("Writing the output as bf16", _CHECK, Change({"out_dtype": BF16.dtype}))
    narrow = _fastest_8_bit_format(machine)
    if any(row.members and row.flops for row in base.rows):
        yield from _quantizations(base, narrow)
    elif narrow and base.flops and any(fmt.itemsize > 1 for fmt in runner.formats):
        yield WhatIf(f"Quantising the inputs to {narrow.name}", _CHECK, Change(dtype=narrow))
    if not any(row.members for row in base.rows):  # it tells a kernel's author what is left to win
        with suppress(Error):  # the bandwidth may be at its limit
            wider = Change(options={"chip": chip(machine, hbm_bandwidth=2 * machine.hbm_bandwidth)})
            note = "No kernel can change that, but it shows how much the traffic costs."
            yield WhatIf("A chip with twice the HBM bandwidth", note, wider)


def _fastest_8_bit_format(machine: Chip) -> Format | None:
    direct = [fmt for fmt in (E4M3, E5M2, INT8) if machine.dtypes[fmt.name] in SPEEDUPS]
    return max(direct, key=machine.rows_per_cycle, default=None)


def _quantizations(base: Timed, narrow: Format | None) -> Iterator[WhatIf]:
    recipes = [{"weights": INT8.name}] * (base.hbm_utilization >= _BUSY)
    if narrow and base.utilization >= _BUSY:
        recipes.append({"weights": narrow.name, "activations": narrow.name})
    note = "This changes the values: tpusim.compare_dtypes says by how much."
    for recipe in recipes:
        given = ", ".join(f'{side}="{name}"' for side, name in recipe.items())
        yield WhatIf(f"tpusim.quantize(fn, {given})", note, Change(quantize=recipe))


def _donation(inputs: Sequence[Input], base: Timed) -> Iterator[WhatIf]:
    """An argument that is not donated is copied before it is updated, as a KV cache is."""
    copied = {row.results[0] for row in base.rows if row.name == "copy"}
    copied |= {x for row in base.rows if _updates(row.members) for x in row.results}
    shapes = set(map(shape_of, copied)).intersection(base.shapes)
    if any(x.type.shape in shapes and not x.is_donated for x in inputs):
        positions = tuple(
            sorted({x.position for x in inputs if x.type.shape in shapes or x.is_donated})
        )
        note = "The results then take the memory of those arguments, and update them in place."
        yield WhatIf(f"donate={positions}", note, Change(options={"donate": positions}))


def _updates(members: Sequence[str]) -> bool:
    return any(name.startswith(("dynamic_update_slice", "scatter")) for name in members)


def larger_batches(inputs: Sequence[Input], base: Timed) -> Iterator[tuple[int, WhatIf]]:
    """Guesses at the arguments that hold a batch, each with the factor by which it grows them."""
    if base.utilization >= _WELL_USED:
        return
    arguments = grouped((each.position, at) for at, each in enumerate(inputs))
    leading = {at: {inputs[x].type.shape[:1] for x in own} for at, own in arguments.items()}
    by_size = grouped((min(x)[0], at) for at, x in leading.items() if len(x) == 1 and () not in x)
    guesses = [
        (size, positions)
        for size, alike in sorted(by_size.items())
        for positions in dict.fromkeys([tuple(alike), (alike[0],), (alike[-1],)])
    ]
    first_output = base.shapes[0][:1] if base.shapes else ()
    guesses.sort(key=lambda guess: (guess[0],) != first_output)
    for size, positions in guesses[:_MAX_BATCH_GUESSES]:
        factor, numbers = 8 if size == 1 else 4, [x for at in positions for x in arguments[at]]
        shapes = {at: (factor * size, *inputs[at].type.shape[1:]) for at in numbers}
        named = f"argument{'s' * (len(positions) > 1)} {', '.join(map(str, positions))}"
        title = f"A batch of {factor * size:,} in place of {size:,}"
        yield factor, WhatIf(title, f"That is the first axis of {named}.", Change(shapes=shapes))


def less_padding(inputs: Sequence[Input]) -> Iterator[WhatIf]:
    """Rounds down the dimension that wastes the most of its last vreg or pass of an MXU."""
    sizes = {size for each in inputs for size in each.type.shape if size > LANES}
    padded = {size: size + -size % LANES for size in sorted(sizes)}
    worst = max(padded, key=lambda size: padded[size] / size, default=None)
    if worst and padded[worst] >= _MUCH_PADDING * worst:
        fitting = padded[worst] - LANES
        shapes = {
            at: tuple(fitting if size == worst else size for size in each.type.shape)
            for at, each in enumerate(inputs)
        }
        note = f"Along lanes and in an MXU, {worst:,} is padded to {padded[worst]:,}."
        yield WhatIf(
            f"A dimension of {fitting:,} in place of {worst:,}", note, Change(shapes=shapes)
        )
