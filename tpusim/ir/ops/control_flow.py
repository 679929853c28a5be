"""Ops that run other ops, and the one that checks a result. Each interpreter carries them out."""

from dataclasses import field

from tpusim.errors import Error
from tpusim.ir.graph import Kernel, Op, Region
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL

_FLAG = Shape((), BOOL)


class Cond(Op):
    opcode, region_titles = "cond", ("then", "else")
    traits = frozenset({Trait.SIDE_EFFECT})

    def result_types(self) -> list[Shape]:
        taken, other = ([value.type for value in region.results] for region in self.regions)
        if taken != other:
            raise Error(f"both sides of a branch must give the same types, not {taken} and {other}")
        return taken

    def verify(self) -> None:
        holds = self.operand_types == [_FLAG] and not any(x.parameters for x in self.regions)
        self.require(holds, "one bool, and sides with no parameters")


class Loop(Op):
    """Takes a flag that says whether to run the body, then what it carries. The body gives both."""

    opcode, variadic, region_titles = "loop", True, ("body",)
    traits = frozenset({Trait.SIDE_EFFECT})

    @property
    def body(self) -> Region:
        return self.regions[0]

    def result_types(self) -> list[Shape]:
        before, after = self.operand_types[1:], [value.type for value in self.body.results[1:]]
        if before != after:
            raise Error(
                f"a loop's body must keep the types that it carries: {before} became {after}"
            )
        return before

    def verify(self) -> None:
        (flag, *carried), again = self.operand_types, [x.type for x in self.body.results[:1]]
        self.require(
            [flag] == again == [_FLAG] and carried == [x.type for x in self.body.parameters],
            "one bool and what it carries, and a body that takes the latter and gives both",
        )


class Outlined(Op):
    """Ops that are kept together under a name."""

    arity, variadic, region_titles = 0, True, ("body",)
    name: str

    @property
    def body(self) -> Region:
        return self.regions[0]

    def result_types(self) -> list[Shape]:
        if self.operand_types != [value.type for value in self.body.parameters]:
            raise Error(f"{self.name} is called with other types than it takes")
        return [value.type for value in self.body.results]


class Call(Outlined):
    opcode = "call"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.SIDE_EFFECT})


class Fusion(Outlined):
    """A call that runs as one kernel."""

    opcode = "fusion"
    traits = frozenset({Trait.GRAPH_ONLY, Trait.SIDE_EFFECT, Trait.ISOLATED})


class KernelCall(Op):
    opcode, arity, variadic = "kernel", 0, True
    traits = frozenset({Trait.GRAPH_ONLY})
    kernel: Kernel

    def result_types(self) -> list[Shape]:
        return [out.array.type for out in self.kernel.outputs]


class Expect(Op):
    """Fails the run unless each element is within `ulps` or `tolerance` of the second operand."""

    opcode, arity = "expect", 2
    traits = frozenset({Trait.GRAPH_ONLY, Trait.SIDE_EFFECT})
    ulps: int = field(metadata={"range": (0, 2**64)})
    tolerance: float

    def result_types(self) -> list[Shape]:
        actual, expected = self.operand_types
        if actual != expected:
            raise Error(f"cannot compare {actual} with {expected}")
        return []
