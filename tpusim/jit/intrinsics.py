"""Functions for jitted code that are defined by the LLVM code that they emit."""

import inspect
from collections.abc import Callable
from typing import Protocol, SupportsIndex, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tpusim.jit.numba_internals import Context, Signature, cgutils

Declaration = TypeVar("Declaration", bound=Callable[..., object])
Scalar = TypeVar("Scalar", bound=np.generic, covariant=True)


def llvm(
    signature: Signature | Callable[..., Signature | None], emit: Callable[..., ir.Value | None]
) -> Callable[[Declaration], Declaration]:
    """Implement a function that has only annotations and a docstring.

    Numba casts the arguments to `signature`. A generic function gives instead a rule from its
    arguments' Numba types to a signature, or to None to reject them. `emit(context, builder,
    *arguments)` takes LLVM values, with a pointer to its data for each array. Its result is bitcast
    to the return type.
    """

    def lower(
        context: Context, builder: ir.IRBuilder, chosen: Signature, values: list[ir.Value]
    ) -> ir.Value | None:
        arguments = [
            context.make_array(kind)(context, builder, x).data
            if isinstance(kind, types.Array)
            else x
            for kind, x in zip(chosen.args, values, strict=True)
        ]
        result = emit(context, builder, *arguments)
        if result is None:
            return None
        return builder.bitcast(result, context.get_value_type(chosen.return_type))

    def define(declaration: Declaration) -> Declaration:
        def typer(_: object, *kinds: types.Type) -> tuple[Signature, object] | None:
            chosen = signature if isinstance(signature, Signature) else signature(*kinds)
            return None if chosen is None else (chosen, lower)

        # Numba matches a call to the typer's parameters, of which the first is its own.
        names = ["typing_context", *inspect.signature(declaration).parameters]
        parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
        vars(typer)["__signature__"] = inspect.Signature(parameters)
        typer.__name__, typer.__doc__ = declaration.__name__, declaration.__doc__
        return cast(Declaration, intrinsic(typer))

    return define


def same_bits(_: Context, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The `emit` of a function that only bitcasts its argument."""
    return value


def call_llvm(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    """Emit a call to one of LLVM's own intrinsics, such as `llvm.fma.v8f32`."""
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class Pointer(Protocol[Scalar]):
    """Raw memory, in jitted code."""

    def __getitem__(self, index: SupportsIndex) -> Scalar: ...
    def __setitem__(self, index: SupportsIndex, value: float | np.number) -> None: ...


@llvm(
    lambda address, scalar: types.CPointer(scalar.instance_type)(types.intp, scalar),
    lambda _, builder, address, scalar: builder.inttoptr(address, ir.IntType(8).as_pointer()),
)
def pointer(address: int | np.integer, scalar: type[Scalar]) -> Pointer[Scalar]:
    """`pointer(address, np.uint16)[i]` reads or writes raw memory, with no checks."""
