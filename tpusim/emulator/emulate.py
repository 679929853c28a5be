"""`emulate`: a context in which JAX launches its Pallas kernels on a simulated chip."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tpusim.chips import Chip, ChipLike
from tpusim.errors import Error
from tpusim.importers.jaxpr import needing_jax
from tpusim.runtime.options import Options, check_options
from tpusim.runtime.result import Result


@dataclass(frozen=True, eq=False)
class Emulation:
    chip: Chip = field(repr=False)
    results: list[Result] = field(default_factory=list)  # one for each launch, in order

    @property
    def cycles(self) -> int:
        return sum(result.cycles for result in self.results)

    @property
    def seconds(self) -> float:
        return self.cycles / self.chip.clock_hz


def emulate(chip: ChipLike = "v5e", **run_options: Any) -> AbstractContextManager[Emulation]:
    """A context in which unchanged JAX code runs each Pallas TPU kernel on a simulated chip.

    It takes the options of `run`, and gives an object whose `results` has a `Result` for each
    launch. Code that asks what device it is on is told of the chip. All but the kernels runs on
    the CPU, and is not timed. The context holds for every thread, and the innermost one counts.

    In a `shard_map`, a launch runs on a chip for each device. `topology` names their slice, and
    gives JAX that many devices; by default it is the most compact one that fits the mesh.
    """
    if (options := check_options(chip, **run_options)).donate:
        raise Error("emulate takes no donate: each kernel updates its aliased inputs in place")
    return emulating(options)


@contextmanager
def emulating(options: Options, *, rounds_dots: bool = False) -> Iterator[Emulation]:
    """With `rounds_dots`, f32 dots outside kernels have a TPU's default precision too."""
    with needing_jax("emulate"):
        from tpusim.emulator import cpu_devices, lowering

    if options.slice:
        cpu_devices.provide_devices(options.slice)
    emulation = Emulation(options.chip)
    with lowering.launching(options, emulation.results, rounds_dots):
        yield emulation
