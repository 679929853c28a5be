"""What to tell someone whose program XLA splits into more kernels than it needs."""

from collections.abc import Iterator, Sequence

from tpusim.compiler.graph.fusion.xla_rules import REFUSALS
from tpusim.ir import ops
from tpusim.profiler.modules import folded_ops
from tpusim.profiler.op_rows import OpRow

_MAX_NAMED = 2


def fusion_note(rows: Sequence[OpRow]) -> str:
    """Names the costliest kernels that only XLA's rules end. Empty if there are none."""
    ranked = folded_ops([vars(row) for row in rows])
    split = [op for op in ranked if any(rows[at].not_fused in REFUSALS for at in op["ops"])]
    if not split:
        return ""
    names = list(dict.fromkeys(op["label"] for op in split))
    listed = "; ".join(names[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        listed += f" and {len(names) - _MAX_NAMED} more"
    note = (
        f"XLA ends a kernel at {listed}, and the next reads the same array again. "
        "On a TPU, it takes a fused kernel in Pallas to save that."
    )
    labels = {at: op["label"] for op in ranked for at in op["ops"]}
    if scores := next((labels[at] for at in _attention_scores(rows) if at in labels), None):
        note += (
            f" Even fused, the attention at {scores} stores its scores: a "
            "flash-attention kernel, such as kernels.flash_attention, stores none."
        )
    return note


def _attention_scores(rows: Sequence[OpRow]) -> Iterator[int]:
    """The place of each product whose softmax is an operand of another product."""
    products = {at for at, row in enumerate(rows) if ops.DotGeneral.opcode in row.members}
    sums = {at for at, row in enumerate(rows) if row.not_fused in REFUSALS and "exp" in row.members}
    for row in (rows[at] for at in sorted(products)):
        # The softmax is in the second product's kernel, or in one of its own just before.
        stored = (rows[at] for at in row.reads if at not in products and "exp" in rows[at].members)
        for softmax in (row, *stored):
            for total in sorted(sums.intersection(softmax.reads) - products):
                yield from (at for at in rows[total].reads if at in products)
