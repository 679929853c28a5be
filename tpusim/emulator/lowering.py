"""Lowers Pallas' calls, on the CPU, to host callbacks that run them on the simulator.

The rules are registered once. Outside `launching` they defer to JAX's own.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tpusim.emulator.divergence import guarded, launches_alone
from tpusim.emulator.host_calls import HostCall, automatic_axes, device_count, manual_mesh
from tpusim.emulator.host_state import HostState
from tpusim.emulator.launcher import Launcher, LoneLaunches, as_stored
from tpusim.emulator.reference_dots import dot_in_passes, uses_the_mxu
from tpusim.importers.jaxpr.jax_internals import (
    ExecuteReplicated,
    _lowerings,
    _platform_specific_lowerings,
    mpmd_map_p,
    pallas_call_p,
    runtime_tokens,
    shard_map_p,
    xla_compiler,
)
from tpusim.importers.jaxpr.pallas_interpreter import INTERPRETING
from tpusim.importers.jaxpr.shardings import mesh_of
from tpusim.importers.jaxpr.tpu_device import CHIP_IN_USE, SLICE_IN_USE
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result

Rule = Callable[..., Sequence[mlir.ir.Value]]

_TPU_OPTIONS = ("xla_tpu_", "xla_jf_", "xla_mosaic_", "xla_msa_", "xla_sc_")
_REPLICATED = "replicated"  # a mark, in place of `interpret`


class _Settings(NamedTuple):
    options: Options
    rounds_dots: bool


# It is part of the keys of JAX's caches, so a jitted function is compiled once for each.
_SETTINGS = jax.make_user_context(None)
_logs: list[list[Result]] = []  # of the open contexts, with the innermost last


@contextmanager
def launching(options: Options, log: list[Result], rounds_dots: bool) -> Iterator[None]:
    """The settings are global, since XLA calls back on threads of its own."""
    settings = [
        (_SETTINGS, _Settings(options, rounds_dots)),
        (CHIP_IN_USE, options.target),
        (SLICE_IN_USE, options.slice),
    ]
    with ExitStack() as stack:
        for context, value in settings:
            stack.callback(context.set_global, context.get_global())
            context.set_global(value)
        _logs.append(log)
        stack.callback(_logs.pop)
        yield


def _logged(result: Result) -> Result:
    for log in _logs[-1:]:
        log.append(result)
    return result


def _execute(self: ExecuteReplicated, *args: object) -> object:
    """Run a program of XLA's. If it launches kernels, wait for it, and raise what they raised."""
    state = next((x for x in self.keepalive or () if isinstance(x, HostState)), None)
    if state is None:
        return _execute_as_usual(self, *args)
    self.has_unordered_effects = True  # or `jit` would skip Python, and this, from the second call
    results = None
    with state.execution():
        try:
            results = _execute_as_usual(self, *args)
            jax.effects_barrier()
        except Exception:
            if state.error is None:
                raise
            runtime_tokens.clear()  # or the failure would be raised again at the next barrier
    return results


def _lower_kernel(
    settings: _Settings,
    _: Rule,
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    **params: Any,
) -> Sequence[mlir.ir.Value]:
    mesh, is_shared = manual_mesh(context), device_count(context) > 1
    sizes = mesh_of(mesh).sizes if mesh and is_shared else {}
    if mesh and is_shared and (automatic := automatic_axes(context)):
        return _on_whole_arrays(automatic, context, operands, params)
    is_replicated = (is_shared and not mesh) or params["interpret"] is _REPLICATED
    launcher = Launcher(
        context.primitive, params, context.avals_in, settings.options, sizes, is_replicated
    )
    inputs, outputs = (list(map(as_stored, x)) for x in (context.avals_in, context.avals_out))
    # As on a TPU, XLA may drop a kernel whose results are unused, unless it has effects.
    declared = getattr(params["compiler_params"], "has_side_effects", False)
    has_effects = getattr(declared, "value", declared) not in (False, "pure")
    call = HostCall(context, inputs, outputs, is_pure=bool(outputs) and not has_effects)
    context.set_tokens_out(context.tokens_in)  # a call that asks for the interpreter has one
    if not sizes:
        return call.from_each(lambda _, __, arrays: _logged(launcher(arrays)).output, operands)
    if launches_alone(params):
        launches = LoneLaunches(launcher, _logged)
        call.state.finishers.append(launches.finish)
        return call.from_each(launches, operands)
    return call.from_all(lambda chips: _logged(launcher.on_slice(chips)).output, operands)


def _on_whole_arrays(
    axes: frozenset[Hashable],
    context: mlir.LoweringRuleContext,
    operands: Sequence[mlir.ir.Value],
    params: dict[str, Any],
) -> Sequence[mlir.ir.Value]:
    """Along the axes that a `shard_map` leaves to XLA, every chip runs the same launch."""
    is_refused = bool(context.module_context.axis_context.manual_axes)  # by a TPU
    mark = {"interpret": _REPLICATED} if is_refused and not launches_alone(params) else {}
    launch = partial(context.primitive.bind, **{**params, **mark})
    whole = jax.shard_map(
        launch, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes, check_vma=False
    )
    results: Sequence[mlir.ir.Value] = mlir.lower_fun(whole)(context, *operands)
    return results


def _lower_shard_map(
    _: _Settings, usual: Rule, context: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Sequence[mlir.ir.Value]:
    if (mesh := params["mesh"]).size > 1:
        params["jaxpr"] = guarded(params["jaxpr"], mesh.axis_names)
    return usual(context, *operands, **params)


def _lower_dot(
    settings: _Settings, usual: Rule, context: mlir.LoweringRuleContext, *sides: Any, **params: Any
) -> Sequence[mlir.ir.Value]:
    options, (out,) = settings.options, context.avals_out
    is_default = settings.rounds_dots and options.precision == "default"
    if not (is_default and uses_the_mxu(context.avals_in, params)):
        return usual(context, *sides, **params)
    dot = partial(dot_in_passes, pass_rows=options.chip.mxu_size, out=out, **params)
    results: Sequence[mlir.ir.Value] = mlir.lower_fun(dot, False)(context, *sides)
    return results


def _compile_options(*args: object, **keywords: Any) -> object:
    """XLA on the CPU would refuse the options that only a TPU's compiler has."""
    if _SETTINGS.value and (given := keywords.get("env_options_overrides")):
        kept = {name: x for name, x in given.items() if not name.startswith(_TPU_OPTIONS)}
        keywords["env_options_overrides"] = kept
    return _options_as_usual(*args, **keywords)


def _register(primitive: Primitive, emulated: Rule) -> None:
    usual: Rule = (_platform_specific_lowerings["cpu"].get(primitive) or _lowerings[primitive]).rule

    def rule(*args: object, **params: object) -> Sequence[mlir.ir.Value]:
        if _SETTINGS.value is None or INTERPRETING.value:
            return usual(*args, **params)
        return emulated(_SETTINGS.value, usual, *args, **params)

    mlir.register_lowering(primitive, rule, platform="cpu")


_register(pallas_call_p, _lower_kernel)
_register(mpmd_map_p, _lower_kernel)
_register(shard_map_p, _lower_shard_map)
_register(lax.dot_general_p, _lower_dot)
_execute_as_usual, ExecuteReplicated.__call__ = ExecuteReplicated.__call__, _execute
_options_as_usual = xla_compiler.get_compile_options
xla_compiler.get_compile_options = _compile_options
