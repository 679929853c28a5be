"""A DLRM, with its lookups on the SparseCores and then on the TensorCores.

    python -m examples.dlrm

The layers are those of MLPerf's first DLRM. The tables are only shapes, and the ids are drawn from
a Zipf distribution, since the time depends on them.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import tpusim
from tpusim import Shape, nn, sparsecore

Bags = tuple[np.ndarray, np.ndarray]  # the ids, and the offset at which each bag starts
Batch = tuple[np.ndarray | Shape, list[Bags]]  # the dense features, and each table's bags
TABLES, ROWS, WIDTH, FEATURES = 26, 1_000_000, 128, 13
BOTTOM, TOP = (512, 256, WIDTH), (1024, 1024, 512, 256, 1)
BATCH, BAG, BATCHES, CHIP = 1024, 8, 4, "v5p"


def forward(model: dict[str, Any], batches: list[Batch], **options: Any) -> list[np.ndarray]:
    """The chance of a click for each example. `options` are those of the lookups."""
    return [_clicks(model, *batch, **options) for batch in batches]


def _clicks(
    model: dict[str, Any], features: np.ndarray, bags: list[Bags], **options: Any
) -> np.ndarray:
    pairs = zip(model["tables"], bags, strict=True)
    rows = [sparsecore.lookup(table, *bag, **options) for table, bag in pairs]
    dense = nn.relu(_mlp(features, model["bottom"]))
    stacked = np.stack([dense, *rows], axis=1).astype(features.dtype)
    interactions = (stacked @ stacked.mT).reshape(len(dense), -1)
    joined = np.concatenate([dense, interactions.astype(dense.dtype)], axis=1)
    return nn.sigmoid(_mlp(joined, model["top"]))


def _mlp(x: np.ndarray, layers: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    for weights, bias in layers[:-1]:
        x = nn.relu(nn.linear(x, weights, bias))
    return nn.linear(x, *layers[-1])


def inputs(
    tables: int = TABLES, rows: int = ROWS, batch: int = BATCH, batches: int = BATCHES
) -> tuple[dict[str, Any], list[Batch]]:
    rng = np.random.default_rng(0)

    def mlp(*sizes: int) -> list[tuple[Shape, Shape]]:
        return [(Shape((a, b), "bf16"), Shape((b,), "bf16")) for a, b in pairwise(sizes)]

    def bags() -> Bags:
        ranks = np.exp(rng.uniform(0, np.log(rows), batch * BAG)).astype(np.int32)  # Zipf's 1/rank
        return ranks - 1, np.arange(0, batch * BAG + 1, BAG, np.int32)

    model = {
        "tables": [Shape((rows, WIDTH), "f32")] * tables,
        "bottom": mlp(FEATURES, *BOTTOM),
        "top": mlp(WIDTH + (tables + 1) ** 2, *TOP),
    }
    features = Shape((batch, FEATURES), "bf16")
    return model, [(features, [bags() for _ in range(tables)]) for _ in range(batches)]


def main() -> None:
    sparse, dense = (
        tpusim.run(partial(forward, **options), *inputs(), chip=CHIP)
        for options in ({}, {"sparse_cores": 0})
    )
    busy = sum(job.record.cycles for job in sparse.sparsecore)
    print(f"{BATCHES} batches of {BATCH:,}, {TABLES} tables, bags of {BAG}, on {CHIP}")
    print(f"lookups on the TensorCores: {dense.seconds * 1e3:.2f} ms")
    print(
        f"lookups on the SparseCores: {sparse.seconds * 1e3:.2f} ms, "
        f"{dense.cycles / sparse.cycles:.1f} times as fast; "
        f"{1 - sparse.breakdown['sync_wait'] / busy:.0%} of their time is hidden by dense layers"
    )


if __name__ == "__main__":
    main()
