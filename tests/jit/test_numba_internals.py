"""Numba calls each hook. Every test runs twice: with its hook, and without, to see the difference.

The hooks of the cache's files are in test_disk_cache.py.
"""

import gc
import re

import numba
import numpy as np
import pytest
from numba import types

from tpusim import jit
from tpusim.jit import numba_internals as internals


@pytest.fixture(params=[True, False], ids=["hooked", "unhooked"])
def hook(request, monkeypatch):
    """Takes an override or an option, removes it in the second run, and says if it is there."""
    monkeypatch.setattr(jit, "cache_folder", lambda module: "")

    def is_present(owner, name):
        if not request.param:
            (monkeypatch.delitem if isinstance(owner, dict) else monkeypatch.delattr)(owner, name)
        return request.param

    return is_present


def compiled(function, argument=1):
    """The result of compiling an entry point."""
    entry = jit.jit(function)
    entry(argument)
    return entry.overloads[entry.signatures[0]]


def compiled_helper(function):
    compiled(lambda x: function(x))
    return internals._HelperCompiler._compiled[function, (types.int64,)]


def calls(result, name):
    return bool(re.search(rf"call [^\n]*{name}", result.library.get_llvm_str()))


def spy(action):
    """An identity function that runs `action` whenever a caller is compiled."""

    def emit(context, builder, x):
        action()
        return x

    return jit.llvm(types.int64(types.int64), emit)(lambda x: None)


def test_llvm_inlines_only_the_helpers_that_ask(hook):
    is_hooked = hook(internals._HelperLibrary, "add_ir_module")

    @jit.jitable
    def apart(x):
        return 3 * x

    @jit.inlined
    def merged(x):
        return x + 1

    result = compiled(lambda x: apart(merged(x)))
    assert calls(result, "apart") == is_hooked
    assert not calls(result, "merged")


def test_a_helper_is_not_optimised_on_its_own(hook):
    is_hooked = hook(internals._HelperLibrary, "_optimize_final_module")

    @jit.inlined
    def merged(x):
        return x + 1

    assert calls(compiled_helper(jit.jitable(lambda x: merged(x))), "merged") == is_hooked


def test_a_helper_gets_no_machine_code_of_its_own(hook):
    is_hooked = hook(internals._HelperLibrary, "_finalize_final_module")
    result = compiled_helper(jit.inlined(lambda x: x + 1))
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    assert (address == 0) == is_hooked


def test_a_helper_is_compiled_once_for_callers_with_different_options(hook):
    is_hooked = hook(internals._HelperCompiler, "compile_extra")
    compilations = []
    noted = spy(lambda: compilations.append(1))
    shared = jit.jitable(lambda x: noted(x))
    first, second = jit.jitable(lambda x: shared(x)), jit.inlined(lambda x: shared(x))
    compiled(lambda x: shared(x) + first(x) + second(x))
    assert (len(compilations) == 1) == is_hooked


def test_needless_passes_are_skipped(hook):
    is_hooked = hook(internals._LeanCompiler, "define_pipelines")

    def passes(function):
        times = compiled(function).metadata["pipeline_times"]["nopython"]
        return {name.partition("_")[2] for name in times}  # each has its position in front

    needless = {*internals._ARRAY_PASSES, internals._CLOSURE_PASS}
    assert passes(lambda x: x) & needless == (set() if is_hooked else needless)
    assert internals._CLOSURE_PASS in passes(lambda x: (lambda: x)())


def test_the_garbage_collector_pauses_for_a_compilation(hook):
    is_hooked = hook(internals._EntryCompiler, "compile_extra")
    collecting = []
    noted = spy(lambda: collecting.append(gc.isenabled()))
    compiled(lambda x: noted(x))
    assert collecting == [not is_hooked] and gc.isenabled()


def test_the_first_compilation_is_announced(hook, caplog):
    is_hooked = hook(internals._EntryCompiler, "compile_extra")
    internals._announce.cache_clear()
    compiled(lambda x: x)
    compiled(lambda x: -x)
    assert caplog.text.count("compiling the simulator") == is_hooked


def test_references_are_not_counted(hook):
    is_hooked = hook(internals.ENTRY_OPTIONS, "_nrt")
    result = compiled(lambda x: x[0], np.zeros(1))
    assert ("NRT_" not in result.library.get_llvm_str()) == is_hooked


def test_no_wrapper_is_made_for_callers_in_c(hook):
    is_hooked = hook(internals.ENTRY_OPTIONS, "no_cfunc_wrapper")
    assert ("@cfunc." not in compiled(lambda x: x).library.get_llvm_str()) == is_hooked


def test_the_cpu_features_are_those_in_the_cache_key(monkeypatch):
    *_, features = numba.njit(lambda: None).targetctx.codegen().magic_tuple()
    assert internals.cpu_features() == features
    monkeypatch.setattr(numba.config, "CPU_FEATURES", "+avx")
    assert internals.cpu_features() == "+avx"
