"""What a chip is: its figures, their limits, and the rates that follow from them."""

from collections.abc import Iterator, Mapping
from dataclasses import field, fields
from functools import cached_property
from typing import Annotated, NamedTuple, TypeVar

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from tpusim.chips.mxu_formats import DTYPES as DTYPES
from tpusim.chips.mxu_formats import MAIN_DTYPES, SPEEDUPS, MxuFormats
from tpusim.errors import Error, format_bytes
from tpusim.numerics.formats import BF16, F32, Format, format_of

Value = TypeVar("Value")

_FUNCTIONS = "reciprocal sqrt rsqrt exp exp2 expm1 log log2 log1p tanh erf sin cos power"
MEASURED = tuple(f"{fmt}.{name}" for fmt in (F32, BF16) for name in _FUNCTIONS.split())  # in `ulps`
TEXTS = ("name", "silicon", "device_kind", "notes")  # the fields that hold text
BASES = ("published", "derived", "fitted", "assumed", "user")


class Source(NamedTuple):
    """Where a figure comes from: one of `BASES`, and the reference or the reason."""

    basis: str
    source: str


class FrozenMap(Mapping[str, Value]):
    """A read-only dict which, unlike `MappingProxyType`, can be hashed and pickled."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(self._pairs)

    @cached_property
    def _pairs(self) -> frozenset[tuple[str, Value]]:
        return frozenset(self._items.items())  # which remembers its hash

    def __repr__(self) -> str:
        return repr(self._items)


Slots = Annotated[int, Field(ge=1, le=64)]
Cycles = Annotated[int, Field(ge=1, le=1024)]
Bandwidth = Annotated[float, Field(ge=1e6, le=1e18)]
Joules = Annotated[float, Field(ge=0, le=1e-6)]  # the ceiling catches a figure given in pJ
Latency = Annotated[float, Field(ge=0, le=1e-2)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(arbitrary_types_allowed=True))
class Chip:
    """A machine to simulate. Make one with `chip`; docs/chips.md explains each field."""

    name: str
    cores: Annotated[int, Field(ge=1, le=16)]
    # The floors of rates and sizes catch a figure given in GHz, GB/s or MiB.
    clock_hz: Annotated[float, Field(ge=1e6, le=1e12)]

    mxus: Annotated[int, Field(ge=1, le=64)]
    mxu_size: Annotated[int, Field(ge=1, le=1024)]
    mxu_rows_per_cycle: Annotated[int, Field(ge=1, le=16)]
    mxu_weights_per_cycle: Annotated[int, Field(ge=1, le=2**20)]
    mxu_fifo_rows: Annotated[int, Field(ge=32, le=2**16)]
    mxu_integer_rows: Annotated[bool, Field(strict=True)] = True
    mxu_widens_rows: Annotated[bool, Field(strict=True)] = True

    vregs: Annotated[int, Field(ge=8, le=4096)]
    scalar_slots: Slots
    vector_slots: Slots
    load_slots: Slots
    store_slots: Slots
    push_slots: Slots
    pop_slots: Slots
    scalar_latency_cycles: Cycles
    vector_latency_cycles: Cycles
    load_latency_cycles: Cycles
    store_latency_cycles: Cycles
    pop_latency_cycles: Cycles
    branch_cycles: Cycles
    signal_cycles: Cycles

    xlus: Slots
    xlu_latency_cycles: Cycles
    transpose_cycles: Cycles
    eup_cycles: Cycles
    eup_latency_cycles: Cycles

    hbm_bytes: Annotated[int, Field(ge=2**10, le=2**50)]
    hbm_bandwidth: Bandwidth
    hbm_efficiency: Annotated[float, Field(gt=0, le=1)]
    hbm_channels: Annotated[int, Field(ge=1, le=64)]
    hbm_run_bytes: Annotated[int, Field(ge=0, le=2**20)]
    hbm_write_cost: Annotated[float, Field(ge=1, le=100)]
    cores_share_hbm: Annotated[bool, Field(strict=True)]
    dma_latency_seconds: Latency
    dma_write_delay_seconds: Annotated[float, Field(ge=0, le=1e-2)]
    dma_write_hold: Annotated[float, Field(ge=0, le=1e6)]
    launch_seconds: Annotated[float, Field(ge=0, le=1)]
    local_dma_latency_seconds: Latency
    vmem_bytes: Annotated[int, Field(ge=2**10, le=2**40)]
    vmem_limit_bytes: Annotated[int, Field(ge=2**10, le=2**40)]
    vmem_bandwidth: Bandwidth
    cmem_bytes: Annotated[int, Field(ge=0, le=2**40)]
    cmem_read_bandwidth: Bandwidth
    cmem_write_bandwidth: Bandwidth
    smem_bytes: Annotated[int, Field(ge=2**10, le=2**30)]

    sparse_cores: Annotated[int, Field(ge=0, le=16)]
    sparse_tiles: Slots
    sparse_lanes: Annotated[int, Field(ge=1, le=1024)]
    sparse_requests: Annotated[int, Field(ge=1, le=256)]
    sparse_sort_cycles: Cycles
    spmem_bytes: Annotated[int, Field(ge=2**10, le=2**30)]
    spmem_latency_cycles: Cycles

    ici_link_bandwidth: Bandwidth
    ici_hop_seconds: Latency
    ici_launch_seconds: Latency = 4e-6
    ici_overlaps_reduce_scatter: Annotated[bool, Field(strict=True)] = True
    ici_dimensions: Annotated[int, Field(ge=0, le=3)]
    ici_wrap_chips: Annotated[int, Field(ge=2, le=1024)]
    pod_chips: Annotated[int, Field(ge=1, le=2**20)]
    host_bandwidth: Bandwidth = 16e9
    host_memory_bytes: Annotated[int, Field(ge=2**10, le=2**50)] = 48 * 2**30

    float_mac_joules: Joules
    int8_mac_joules: Joules
    vector_op_joules: Joules
    vmem_byte_joules: Joules
    cmem_byte_joules: Joules
    hbm_byte_joules: Joules
    idle_watts: Annotated[float, Field(ge=0, le=1e5)]

    dtypes: FrozenMap[str]
    # The most that the real chip's functions are off. The simulation does not depend on it.
    ulps: FrozenMap[float] = field(default=FrozenMap({}), repr=False)
    silicon: str = field(default="", repr=False)  # the real timings that it was checked against
    device_kind: str = field(default="", repr=False)  # JAX's name for it
    notes: str = field(default="", repr=False)
    # By field name, and by "dtypes.bf16" and so on.
    sources: FrozenMap[Source] = field(repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.vmem_limit_bytes > self.vmem_bytes:
            raise Error(
                f"vmem_limit_bytes ({format_bytes(self.vmem_limit_bytes)}) is above vmem_bytes "
                f"({format_bytes(self.vmem_bytes)}); lower the limit or raise vmem_bytes"
            )
        if self.hbm_bandwidth * self.hbm_efficiency < 1e3:
            raise Error("hbm_efficiency leaves under 1000 bytes/s of hbm_bandwidth; raise either")
        if self.ici_dimensions == 1:
            raise Error("ici_dimensions is 1; it must be 2 or 3, or 0 for no interconnect")
        widened = [name for name in MAIN_DTYPES if self.dtypes[name] == "widened"]
        if widened and self.dtypes["bf16"] not in SPEEDUPS:
            raise Error(
                f"widening {' and '.join(widened)} needs a native bf16, and bf16 is "
                f"{self.dtypes['bf16']}; make bf16 native, or widen nothing"
            )
        if all(self.dtypes[name] == "refused" for name in MAIN_DTYPES):
            raise Error(f"every dtype of {', '.join(MAIN_DTYPES)} is refused; make one native")

    @property
    def accuracy(self) -> str:
        """Whether its timings have been checked against a real chip's."""
        edited = any(self.sources[key].basis == "user" for key in self._timed_figures)
        if not self.silicon:
            return f"{self.name} is not checked against silicon"
        if edited:
            return f"{self.name}, as changed, is not checked against silicon"
        return f"{self.name} is checked against silicon on {self.silicon}"

    @property
    def _timed_figures(self) -> dict[str, object]:
        """Those that the times of the TensorCores follow from."""
        others = ("vmem_limit_bytes", "sparse_", "spmem_", "ici_", "pod_", "host_")
        return {
            key: getattr(self, key)
            for key in FIGURES
            if not key.startswith(others) and not key.endswith(("_joules", "_watts"))
        } | {f"dtypes.{name}": support for name, support in self.dtypes.items()}

    def multiplies(self, left: Format, right: Format) -> bool:
        """Whether the MXU takes this pair of operands with no cast. An f32 counts as bf16."""
        return mxu_formats(self).multiplies(left, right)

    def operand_format(self, fmt: Format) -> Format:
        """The format in which the MXU takes two operands of format `fmt`."""
        return mxu_formats(self).chosen(fmt, fmt)[0]

    def rows_per_cycle(self, fmt: Format, weights: Format | None = None) -> int:
        """Rows of format `fmt` that each MXU takes in a cycle, by default against such weights."""
        formats = mxu_formats(self)
        return self.mxu_rows_per_cycle * formats.rate(*formats.chosen(fmt, weights or fmt))

    def peak_flops(self, dtype: object = "bf16") -> float:
        """Operations a second with every MXU of the chip busy; a multiply-add counts as two."""
        pes = self.cores * self.mxus * self.mxu_size**2
        return 2 * pes * self.rows_per_cycle(format_of(dtype)) * self.clock_hz


def mxu_formats(chip: Chip) -> MxuFormats:
    return MxuFormats(chip.name, chip.dtypes, chip.mxu_integer_rows, chip.mxu_widens_rows)


# The fields that hold one number or switch.
FIGURES = tuple(f.name for f in fields(Chip) if f.name not in (*TEXTS, "dtypes", "ulps", "sources"))
