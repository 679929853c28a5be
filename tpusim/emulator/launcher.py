"""One call of a Pallas kernel in a JAX program: compiled once, and run at each launch."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import product

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive

from tpusim.emulator.host_calls import Arrays
from tpusim.emulator.tpu_errors import failing_as_on_a_tpu
from tpusim.errors import Error
from tpusim.ici.topology import Slice, slice_of
from tpusim.importers.jaxpr import from_jax
from tpusim.importers.jaxpr.tpu_lowering import lowering_error
from tpusim.importers.jaxpr.values import DMA_SEMAPHORE, is_key
from tpusim.ir.source_locations import warn_portability
from tpusim.runtime.compiled import Argument, compile_for
from tpusim.runtime.garbage import RESULTS_ARE_INTERMEDIATE
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result
from tpusim.runtime.run import execute
from tpusim.runtime.slices.run import joined, run_chip, run_per_chip
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.trace.context import MESH_AXES, setting

_NOT_PARTITIONED = (
    "a TPU cannot partition a kernel among devices, and here it runs on whole arrays; "
    "call it in a shard_map over all of the mesh's axes"
)


class Launcher:
    """It takes and gives arrays as XLA holds them, so a random key is its words.

    `mesh` is that of the `shard_map` around the call, and is empty unless it has several devices.
    """

    def __init__(
        self,
        primitive: Primitive,
        parameters: Mapping[str, object],
        avals: Sequence[ShapedArray],
        options: Options,
        mesh: Mapping[str, int],
        is_replicated: bool,
    ) -> None:
        def call(*arrays: jax.Array) -> list[jax.Array]:
            if is_replicated:
                warn_portability(_NOT_PARTITIONED)
            operands = map(_as_declared, arrays, avals)
            results = primitive.bind(*operands, **{**parameters, "interpret": False})
            return list(map(_stored, results)) or [
                jax.numpy.int32(0)
            ]  # a program must return something

        options = replace(options, slice=_slice_for(options, math.prod(mesh.values())))
        self._program, self._options, self.mesh = from_jax(call), options, mesh
        stored = list(map(as_stored, avals))
        zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in stored]
        program, leaves = flat_program(self._program, zeros)
        # The launch is the kernel alone: any copy of an aliased input is XLA's, and is not timed.
        aliases = dict(parameters.get("input_output_aliases", ()))  # type: ignore[call-overload]
        bounds = getattr(parameters.get("grid_mapping"), "num_dynamic_grid_bounds", 0)
        options = replace(options, donate=tuple(bounds + number for number in aliases))
        on_mesh = setting(MESH_AXES, mesh) if mesh else nullcontext()
        with failing_as_on_a_tpu(call, stored), on_mesh:
            self._compiled = compile_for(program, admit_arguments(leaves), options)
        if parameters.get("debug"):
            lowering_error(call, stored)  # JAX prints the jaxpr and the Mosaic module as it lowers

    def __call__(self, arrays: Arrays) -> Result:
        with _intermediate():
            return execute(self._compiled, self._admitted(arrays), self._options)

    def on_slice(self, chips: Sequence[Arrays]) -> Result:
        with _intermediate():
            args = list(map(self._admitted, chips))
            return run_per_chip(self._compiled, self.mesh, args, self._options)

    def on_chip(self, number: int, arrays: Arrays) -> Result:
        with _intermediate():
            return run_chip(self._compiled, number, self._admitted(arrays), self._options)

    def joined(self, results: Mapping[int, Result]) -> Result:
        return joined(results, self.mesh, self._options)

    def _admitted(self, arrays: Arrays) -> list[Argument]:
        return admit_arguments(flat_program(self._program, arrays)[1])


class LoneLaunches:
    """Each device runs its own chip when it comes. The nth runs of all are logged as one launch."""

    def __init__(self, launcher: Launcher, log: Callable[[Result], object]) -> None:
        self._launcher, self._log = launcher, log
        self._unfinished: dict[int, dict[int, Result]] = {}

    def __call__(self, number: int, earlier: int, arrays: Arrays) -> Arrays:
        result = self._launcher.on_chip(number, arrays)
        (results := self._unfinished.setdefault(earlier, {}))[number] = result
        if len(results) == math.prod(self._launcher.mesh.values()):
            self._log(self._launcher.joined(self._unfinished.pop(earlier)))
        return list(result.output)

    def finish(self) -> None:
        """The program has ended, so the devices that have not come have skipped these."""
        launches, self._unfinished = self._unfinished, {}
        for results in launches.values():
            self._log(self._launcher.joined(results))


def _intermediate() -> AbstractContextManager[None]:
    return setting(RESULTS_ARE_INTERMEDIATE, True)  # JAX may yet drop any garbage in them


def _slice_for(options: Options, chips: int) -> Slice | None:
    """A mesh that is smaller than the slice takes a block of it, if one has that many chips."""
    if chips == 1:
        return None
    if (whole := options.slice) is None:
        return slice_of(options.chip, chips)
    if chips > whole.chips:
        raise Error(
            f"the mesh has {chips} devices and the {whole.name} slice has {whole.chips}; make the "
            "mesh from jax.devices() inside emulate, or give a larger topology"
        )
    blocks = (x for x in product(*(range(1, n + 1) for n in whole.shape)) if math.prod(x) == chips)
    block = min(blocks, key=sum, default=chips)
    return whole if block == whole.shape else slice_of(options.chip, block)


def as_stored(aval: ShapedArray) -> ShapedArray:
    if isinstance(aval.dtype, np.dtype):
        return aval
    words = jax.eval_shape(_stored, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return ShapedArray(words.shape, words.dtype)


def _stored(x: jax.Array) -> jax.Array:
    """A semaphore holds nothing between kernels, since each kernel finishes its copies."""
    if x.dtype.name == DMA_SEMAPHORE:
        return jax.numpy.zeros(x.shape, np.int32)
    return jax.random.key_data(x) if is_key(x.dtype) else x


def _as_declared(x: jax.Array, aval: ShapedArray) -> jax.Array:
    if aval.dtype.name == DMA_SEMAPHORE:
        return jax.lax.empty(aval.shape, aval.dtype)
    return jax.random.wrap_key_data(x, dtype=aval.dtype) if is_key(aval.dtype) else x
