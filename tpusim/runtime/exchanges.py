"""One chip's part in a collective, which stands for its result until something reads that."""

from dataclasses import dataclass

from tpusim.ir import ops
from tpusim.numerics.formats import HostArray
from tpusim.runtime.garbage import Garbage


@dataclass(eq=False)
class Exchange:
    """The chip fills in what it sends. The rest is known once every member has sent its own."""

    op: ops.Collective
    number: int  # among the chip's collectives, in the order in which it reached them
    issued: int  # the cycle in which the chip reached it
    array: HostArray | None  # what it sends, and then what it receives; None for timing alone
    garbage: Garbage | None  # in that array
    start: int = 0
    end: int | None = None
    stall_cycles: int = 0  # for which the chip had nothing to do but wait for it

    @property
    def traffic(self) -> dict[str, int]:
        """The chip reads its operand from HBM, and writes the result there."""
        sent, received = (x.type for x in (*self.op.operands, self.op.result))
        return {
            "hbm_read": sent.format.nbytes(sent.size),
            "hbm_write": received.format.nbytes(received.size),
        }
