"""Emits the calls that an XLA program makes to the host, from one device or from all of a mesh's.

XLA runs callbacks on a pool of few threads, so one that waited for another device's could wait for
ever. It also ends the process if a device is a minute late for a collective. So the devices meet in
a collective of XLA's, and leave a launch together, however long that takes.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from tpusim.emulator.host_state import CallCounts, HostState
from tpusim.importers.jaxpr.jax_internals import _callback_op_sharding, emit_python_callback
from tpusim.numerics.formats import HostArray

Arrays = Sequence[HostArray]
Avals = Sequence[ShapedArray]
Values = Sequence[mlir.ir.Value]

_NUMBER = ShapedArray((), np.int32)


def manual_mesh(context: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh | None:
    """That of the `shard_map` around an equation."""
    mesh = getattr(context.module_context.axis_context, "mesh", None)
    return mesh and mesh.abstract_mesh


def automatic_axes(context: mlir.LoweringRuleContext) -> frozenset[Hashable]:
    """Those of that mesh that the `shard_map` leaves to XLA."""
    axes = context.module_context.axis_context
    return frozenset(axes.mesh.axis_names).difference(axes.manual_axes, axes.mesh.manual_axes)


def device_count(context: mlir.LoweringRuleContext) -> int:
    """Of the whole program."""
    mesh = manual_mesh(context)
    return int(mesh.size if mesh else context.module_context.axis_context.num_devices)


@dataclass(frozen=True)
class HostCall:
    context: mlir.LoweringRuleContext
    inputs: Avals
    outputs: Avals
    is_pure: bool = True  # so that XLA may drop it if its results are unused

    @property
    def state(self) -> HostState:
        return HostState.of(self.context.module_context)

    def from_each(self, function: Callable[[int, int, Arrays], Arrays], operands: Values) -> Values:
        """Each device calls `function` alone, with its number and the count of its earlier calls.

        Outside a `shard_map` one device does, on whole arrays.
        """
        state, outputs, devices = self.state, self.outputs, device_count(self.context)
        counts = CallCounts(state, devices)

        def call(number: HostArray, *arrays: HostArray) -> Arrays:
            with state.lock:
                earlier = counts.add(int(number))
                with state.keeping_errors():
                    if not state.error:
                        return _typed(function(int(number), earlier, _copied(arrays)), outputs)
            if devices == 1:  # which no other waits for
                raise RuntimeError("a kernel has failed")
            return _zeros(outputs)

        return self._emit(call, [self._number(), *operands], [_NUMBER, *self.inputs], outputs)

    def from_all(
        self, function: Callable[[list[Arrays]], Sequence[Arrays]], operands: Values
    ) -> Values:
        """One call of `function` takes every device's arrays, and gives each one's results."""
        mesh = manual_mesh(self.context)
        assert mesh
        meeting = _Meeting(self.state, function, self.outputs, mesh.size)
        number, numbers = self._number(), ShapedArray((mesh.size,), np.int32)
        gather = partial(jax.lax.all_gather, axis_name=mesh.axis_names)
        zeros = list(map(mlir.ir_constant, _zeros(self.outputs)))
        # The branch is always taken. XLA moves it as one, and starts no other collective meanwhile.
        always = self._apply(lambda x: x >= 0, number, ShapedArray((), np.bool_))
        branch = stablehlo.IfOp([x.type for x in zeros], always)
        with mlir.ir.InsertionPoint(branch.true_branch.blocks.append()):
            inputs = [_NUMBER, *self.inputs]
            (ticket,) = self._emit(meeting.arrive, [number, *operands], inputs, [_NUMBER])
            tickets = [ticket, self._apply(gather, ticket, numbers)]
            stablehlo.return_(self._emit(meeting.leave, tickets, [_NUMBER, numbers], self.outputs))
        with mlir.ir.InsertionPoint(branch.false_branch.blocks.append()):
            stablehlo.return_(zeros)
        return list(branch.results)

    def _number(self) -> mlir.ir.Value:
        """This device's, in the mesh's row-major order."""
        zero = mlir.ir_constant(np.int32(0))
        if device_count(self.context) == 1 or not manual_mesh(self.context):
            return zero
        return stablehlo.convert(zero.type, stablehlo.partition_id())

    def _apply(
        self, function: Callable[[jax.Array], jax.Array], number: mlir.ir.Value, out: ShapedArray
    ) -> mlir.ir.Value:
        context = self.context.replace(avals_in=[_NUMBER], avals_out=[out], tokens_out=None)
        return mlir.lower_fun(function, False)(context, number)[0]

    def _emit(
        self,
        callback: Callable[..., Arrays],
        operands: Values,
        inputs: Avals,
        outputs: Avals,
    ) -> Values:
        axes = self.context.module_context.axis_context
        is_shared = device_count(self.context) > 1
        results: Values = emit_python_callback(
            self.context.replace(avals_in=inputs, avals_out=outputs),
            callback,
            None,
            operands,
            inputs,
            outputs,
            has_side_effect=not self.is_pure,
            returns_token=False,
            sharding=_callback_op_sharding(axes, None, outputs) if is_shared else None,
        )[0]
        return results


class _Meeting:
    """Each device leaves its arrays, for a ticket. The first to hold all tickets makes the call."""

    def __init__(
        self,
        state: HostState,
        function: Callable[[list[Arrays]], Sequence[Arrays]],
        outputs: Avals,
        devices: int,
    ) -> None:
        self._state, self._function, self._outputs = state, function, outputs
        self._counts, self._issued = CallCounts(state, devices), itertools.count()
        self._given: dict[int, Arrays] = {}
        self._results: dict[int, Arrays] = {}
        state.finishers += [self._given.clear, self._results.clear]

    def arrive(self, number: HostArray, *arrays: HostArray) -> Arrays:
        with self._state.lock:
            self._counts.add(int(number))
            self._given[ticket := 1 + next(self._issued) % 2**30] = _copied(arrays)
        return [np.array(ticket, np.int32)]

    def leave(self, ticket: HostArray, everyones: HostArray) -> Arrays:
        with self._state.lock, self._state.keeping_errors():
            if int(ticket) in self._given:
                given = list(map(self._given.pop, tickets := everyones.tolist()))
                if not self._state.error:
                    results = (_typed(x, self._outputs) for x in self._function(given))
                    self._results.update(zip(tickets, results, strict=True))
        return self._results.pop(int(ticket), None) or _zeros(self._outputs)


def _copied(arrays: Arrays) -> Arrays:
    """XLA reuses its buffers, and a result may keep an input to replay the run."""
    return [np.array(x) for x in arrays]


def _typed(arrays: Arrays, avals: Avals) -> Arrays:
    return [np.asarray(x, aval.dtype) for x, aval in zip(arrays, avals, strict=False)]


def _zeros(avals: Avals) -> Arrays:
    return [np.broadcast_to(np.zeros((), aval.dtype), aval.shape) for aval in avals]
