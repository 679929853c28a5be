"""What to expect of a real chip, whose transcendentals are coarser than the simulator's."""

from tpusim.chips import Chip
from tpusim.ir.graph import Region
from tpusim.ir.traits import Trait
from tpusim.validator.accumulation import all_ops

_MEASURED_AS = {"divide": "reciprocal"}  # only 1 / x has been measured


def silicon_errors(region: Region, chip: Chip) -> dict[str, float | None]:
    """The most ULPs of each function that a program uses, or `None` if the chip's file has none."""
    used = {
        f"{op.result.type.format}.{_MEASURED_AS.get(op.opcode, op.opcode)}"
        for op in all_ops(region)
        if op.has(Trait.TRANSCENDENTAL)
    }
    return {name: chip.ulps.get(name) for name in sorted(used)}
