"""A collective as one chip saw it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CollectiveRun:
    """Times are in cycles, from the start of the run."""

    name: str  # such as "all_reduce"
    axes: tuple[str, ...]  # of the mesh
    bytes: int  # of one group's whole array
    source: str
    issued: int  # when the chip reached it
    start: int  # when all its members had, and its links were free
    end: int
    stall_cycles: int  # its last, in which the chip had nothing to do but wait for it
    hbm_bytes: int  # that the chip read and wrote
    op: int  # its place in `Result.ops`

    @property
    def axes_text(self) -> str:
        return "+".join(self.axes) or "one chip"

    @property
    def label(self) -> str:
        return f"{self.name} over {self.axes_text}"
