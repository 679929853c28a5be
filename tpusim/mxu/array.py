"""The bare systolic array: one mesh of any size and dataflow, with no core or memory round it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error, suggest
from tpusim.host import require_memory
from tpusim.mxu import mesh_state
from tpusim.mxu.dataflows import Job, advance, make_job
from tpusim.mxu.mesh_state import MAX_SIZE, Floats, Mesh, make_mesh
from tpusim.mxu.probe import Registers, read_registers
from tpusim.numerics.casts import admit, cast
from tpusim.numerics.formats import BF16, F32, INT32, HostArray, format_of
from tpusim.numerics.integers import is_integer
from tpusim.numerics.words import Words

_DATAFLOWS = ("ws", "is", "os")
_PE_CYCLES_PER_CALL = 1 << 26  # between returns to Python, where Ctrl-C can interrupt
_MIN_PES = 1024  # a cycle of a smaller array takes about as long as one of this many PEs


@dataclass(frozen=True, eq=False)
class ArrayResult:
    output: HostArray  # float32, or int32 for two integer operands
    cycles: int
    drain_cycles: int  # those of `cycles` in which an output-stationary array only drains
    utilization: float  # useful multiply-adds over PEs × cycles


class SystolicArray:
    """`rows` × `cols` PEs that compute `a @ b` a clock at a time.

    `dataflow` names what stays in the PEs: the weights `b` ("ws"), the inputs `a` ("is") or the
    outputs ("os"). With `overlap`, a tile loads or drains while another one streams.
    """

    def __init__(self, rows: int, cols: int, dataflow: str = "ws", overlap: bool = True) -> None:
        for name, size in (("rows", rows), ("cols", cols)):
            if not is_integer(size) or not 1 <= size <= MAX_SIZE:
                raise Error(f"{name} is {size!r}; use a whole number from 1 to {MAX_SIZE}")
        if not isinstance(dataflow, str) or dataflow.lower() not in _DATAFLOWS:
            raise Error(f"unknown dataflow {dataflow!r}; {suggest(str(dataflow), _DATAFLOWS)}")
        if not isinstance(overlap, int | np.bool_):
            raise Error(f"overlap is {overlap!r}; use True or False")
        self.rows, self.cols = int(rows), int(cols)
        self.dataflow, self.overlap = dataflow.lower(), bool(overlap)
        self._started: tuple[Mesh, Job] | None = None
        self._multiply_adds = 0

    def __repr__(self) -> str:
        return f"SystolicArray({self.rows}, {self.cols}, {self.dataflow!r}, overlap={self.overlap})"

    def run(self, a: ArrayLike, b: ArrayLike) -> ArrayResult:
        """Step through all of `a @ b`."""
        self.start(a, b)
        while not self.done:
            self.step(_PE_CYCLES_PER_CALL)
        return self.result

    def start(self, a: ArrayLike, b: ArrayLike) -> None:
        """Empty the array, and stand at cycle 0 of `a @ b`."""
        a, b = admit(a), admit(b)
        _check_shapes(a.shape, b.shape)
        on_integers = not (format_of(a.dtype).is_float or format_of(b.dtype).is_float)
        left, top = _as_words("a", a), _as_words("b", b)
        if self.dataflow == "is":  # weight-stationary, on the transposed product
            left, top = top.T, left.T
        sums_mode = mesh_state.HOLD_INT32_SUMS if on_integers else mesh_state.HOLD_SUMS
        mode = sums_mode if self.dataflow == "os" else mesh_state.HOLD_WEIGHTS
        mesh = make_mesh(1, self.rows, self.cols, 1, (1, self.cols), mode)
        self._started = mesh, make_job(mesh, left, top, self.overlap, on_integers)
        self._multiply_adds = a.size * b.shape[1]

    def step(self, n: int = 1) -> None:
        """Run `n` cycles, or as many as are left."""
        if not is_integer(n) or n < 0:
            raise Error(f"cannot step {n!r} cycles; use a whole number, 0 or more")
        mesh, job = self._state()
        most = _PE_CYCLES_PER_CALL // max(self.rows * self.cols, _MIN_PES)
        goal = self.cycle + int(n)
        while self.cycle < goal and not self.done:
            advance(mesh, job, min(goal - self.cycle, most))

    @property
    def cycle(self) -> int:
        """Cycles run since `start`."""
        return self._count("cycle")

    @property
    def done(self) -> bool:
        return self._count("collected") == self._count("to_collect")

    @property
    def result(self) -> ArrayResult:
        if not self.done:
            raise Error(f"there is no result yet at cycle {self.cycle}; step until .done")
        job = self._state()[1]
        output = job.output.view((INT32 if job.is_integer else F32).dtype)
        return ArrayResult(
            output=(output.T if self.dataflow == "is" else output).copy(),
            cycles=self.cycle,
            drain_cycles=self._count("drain_cycles"),
            utilization=self._multiply_adds / (self.rows * self.cols * self.cycle),
        )

    @property
    def weights(self) -> Floats:
        """The element of `b` in each PE."""
        return self._operands()[1]

    @property
    def activations(self) -> Floats:
        """The element of `a` in each PE."""
        return self._operands()[0]

    @property
    def partial_sums(self) -> HostArray:
        """Each PE's sum, after its last multiply-add."""
        return np.asarray(self._registers().partial_sums[0])

    @property
    def shadow(self) -> HostArray:
        """Each PE's second register: the next tile's operand, or a sum that waits to drain."""
        return self._registers().shadow

    def _operands(self) -> tuple[Floats, Floats]:
        registers = self._registers()
        from_left, from_top = registers.activations[0], registers.weights
        return (from_top, from_left) if self.dataflow == "is" else (from_left, from_top)

    def _registers(self) -> Registers:
        return read_registers(self._state()[0], 0)

    def _count(self, name: str) -> int:
        return int(self._state()[1].progress[name][0])

    def _state(self) -> tuple[Mesh, Job]:
        if self._started is None:
            raise Error("the array has no operands yet; call start(a, b) first")
        return self._started


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
        raise Error(f"cannot multiply shapes {a} and {b}; give matrices of (M, K) and (K, N)")
    if 0 in a + b:
        raise Error(f"cannot multiply shapes {a} and {b}; every dimension must be 1 or more")
    elements = a[0] * a[1] + b[0] * b[1] + a[0] * b[1]
    require_memory(2 * F32.itemsize * elements, f"multiplying shapes {a} and {b}")


def _as_words(name: str, operand: HostArray) -> Words:
    """An operand as the PEs take it: the float32 bits of its values in bf16 or int8."""
    fmt = format_of(operand.dtype)
    if fmt.is_float:
        operand = cast(cast(operand, F32), BF16)  # which flushes subnormals
    else:
        for extreme in (int(operand.min()), int(operand.max())):
            if not -128 <= extreme <= 127:
                raise Error(
                    f"{name} holds {extreme}, and integer operands are int8 (-128 to 127); "
                    "scale it down or convert it to floats"
                )
    return cast(operand, F32).view(np.int32)
