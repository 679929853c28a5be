"""Lowers Pallas' calls, on the CPU, to host callbacks that run them on the simulator.

The rules are registered once. Outside `launching` they defer to JAX's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tpusim.emulator.launcher import Launcher, as_stored
from tpusim.emulator.reference_dots import dot_in_passes, uses_the_mxu
from tpusim.importers.jaxpr.jax_internals import (
    ExecuteReplicated,
    _lowerings,
    _platform_specific_lowerings,
    emit_python_callback,
    mpmd_map_p,
    pallas_call_p,
    runtime_tokens,
    xla_compiler,
)
from tpusim.importers.jaxpr.pallas_interpreter import INTERPRETING
from tpusim.importers.jaxpr.tpu_device import CHIP_IN_USE
from tpusim.numerics.formats import HostArray
from tpusim.runtime.options import Options
from tpusim.runtime.result import Result

Rule = Callable[..., Sequence[mlir.ir.Value]]

_TPU_OPTIONS = ("xla_tpu_", "xla_jf_", "xla_mosaic_", "xla_msa_", "xla_sc_")


class _Settings(NamedTuple):
    options: Options
    rounds_dots: bool


# It is part of the keys of JAX's caches, so a jitted function is compiled once for each.
_SETTINGS = jax.make_user_context(None)
_logs: list[list[Result]] = []  # of the open contexts, with the innermost last


@contextmanager
def launching(options: Options, log: list[Result], rounds_dots: bool) -> Iterator[None]:
    """The settings are global, since XLA calls back on threads of its own."""
    settings = (_SETTINGS, _Settings(options, rounds_dots)), (CHIP_IN_USE, options.target)
    with ExitStack() as stack:
        for context, value in settings:
            stack.callback(context.set_global, context.get_global())
            context.set_global(value)
        _logs.append(log)
        stack.callback(_logs.pop)
        yield


class _Callback:
    """XLA would reduce an exception to its text, so this keeps it for `_execute` to raise."""

    def __init__(self, launcher: Launcher, results: Sequence[ShapedArray]) -> None:
        self._launcher, self._results = launcher, results
        self.error: BaseException | None = None

    def __call__(self, *arrays: HostArray) -> list[HostArray]:
        try:
            result = self._launcher(arrays)
        except BaseException as error:
            self.error = error
            raise
        for log in _logs[-1:]:
            log.append(result)
        pairs = zip(result.output, self._results, strict=False)
        return [np.asarray(x, aval.dtype) for x, aval in pairs]


def _execute(self: ExecuteReplicated, *args: object) -> object:
    """Run a program of XLA's. If it launches kernels, wait for it, and raise what they raised."""
    callbacks = [x for x in self.keepalive or () if isinstance(x, _Callback)]
    if not callbacks:
        return _execute_as_usual(self, *args)
    self.has_unordered_effects = True  # or `jit` would skip Python, and this, from the second call
    try:
        results = _execute_as_usual(self, *args)
        jax.effects_barrier()
        return results
    except Exception:
        failed = next((callback for callback in callbacks if callback.error), None)
        if failed is None:
            raise
        runtime_tokens.clear()  # or the failure would be raised again at the next barrier
        error, failed.error = failed.error, None
    assert error
    raise error


def _lower_kernel(
    settings: _Settings,
    _: Rule,
    context: mlir.LoweringRuleContext,
    *operands: object,
    **params: Any,
) -> Sequence[mlir.ir.Value]:
    launcher = Launcher(context.primitive, params, context.avals_in, settings.options)
    inputs, outputs = (list(map(as_stored, x)) for x in (context.avals_in, context.avals_out))
    callback = _Callback(launcher, outputs)
    context.module_context.add_keepalive(callback)
    # As on a TPU, XLA may drop a kernel whose results are unused, unless it has effects.
    declared = getattr(params["compiler_params"], "has_side_effects", False)
    has_effects = getattr(declared, "value", declared) not in (False, "pure")
    results: Sequence[mlir.ir.Value] = emit_python_callback(
        context.replace(avals_in=inputs, avals_out=outputs),
        callback,
        None,
        operands,
        inputs,
        outputs,
        has_side_effect=has_effects or not outputs,
        returns_token=False,
    )[0]
    context.set_tokens_out(context.tokens_in)  # a call that asks for the interpreter has one
    return results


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
_register(lax.dot_general_p, _lower_dot)
_execute_as_usual, ExecuteReplicated.__call__ = ExecuteReplicated.__call__, _execute
_options_as_usual = xla_compiler.get_compile_options
xla_compiler.get_compile_options = _compile_options
