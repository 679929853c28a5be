"""A DLRM, served and then trained, with its tables on the SparseCores and on the TensorCores.

    python -m examples.dlrm

The layers are those of MLPerf's first DLRM. The tables are only shapes, and the ids are drawn from
a Zipf distribution, since the time depends on them.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import tpusim
from tpusim import Shape, nn, sparsecore

Bags = tuple[np.ndarray, np.ndarray]  # the ids, and the offset at which each bag starts
Batch = tuple[np.ndarray | Shape, list[Bags]]  # the dense features, and each table's bags
Layers = list[tuple[np.ndarray, np.ndarray]]  # the weights and the bias of each
TABLES, ROWS, WIDTH, FEATURES = 26, 1_000_000, 128, 13
BOTTOM, TOP = (512, 256, WIDTH), (1024, 1024, 512, 256, 1)
BATCH, BAG, BATCHES, CHIP = 1024, 8, 4, "v5p"


def forward(model: dict[str, Any], batches: list[Batch], **options: Any) -> list[np.ndarray]:
    """The chance of a click for each example. `options` are those of the lookups."""
    return [nn.sigmoid(_activations(model, *batch, **options)[-1][-1]) for batch in batches]


def train(
    model: dict[str, Any], batch: Batch, clicks: np.ndarray, rate: float = 0.01, **options: Any
) -> tuple[dict[str, Any], np.ndarray]:
    """One step: the new model, and the old one's loss.

    The layers take a step of SGD. So do the tables, or of Adagrad if the model has accumulators.
    """
    features, bags = batch
    bottom, stacked, top = _activations(model, features, bags, **options)
    logits, dense, narrow = top[-1].astype(np.float32), stacked[:, 0], features.dtype
    loss = np.mean(np.logaddexp(0, logits) - clicks * logits)

    new, errors = {}, (nn.sigmoid(logits) - clicks) / len(clicks)
    of_joined, new["top"] = _backward(top, model["top"], errors.astype(narrow), rate)
    of_pairs = of_joined[:, WIDTH:].reshape(len(clicks), len(bags) + 1, -1)
    of_stacked = (of_pairs + of_pairs.mT) @ stacked
    of_dense = np.where(dense > 0, of_joined[:, :WIDTH] + of_stacked[:, 0], 0)
    _, new["bottom"] = _backward(bottom, model["bottom"], of_dense.astype(narrow), rate)

    options["learning_rate"] = rate
    work = [(x, *bags[n], of_stacked[:, n + 1]) for n, x in enumerate(model["tables"])]
    if "accumulators" in model:
        pairs = zip(work, model["accumulators"], strict=True)
        both = [sparsecore.adagrad(*each, accumulator=x, **options) for each, x in pairs]
        new["tables"], new["accumulators"] = map(list, zip(*both, strict=True))
    else:
        new["tables"] = [sparsecore.sgd(*each, **options) for each in work]
    return {name: new[name] for name in model}, loss


def _activations(
    model: dict[str, Any], features: np.ndarray, bags: list[Bags], **options: Any
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """The bottom layers', the vectors that interact, and the top layers', which end in logits."""
    pairs = zip(model["tables"], bags, strict=True)
    rows = [sparsecore.lookup(table, *bag, **options) for table, bag in pairs]
    bottom = _mlp(features, model["bottom"])
    dense = nn.relu(bottom[-1])
    stacked = np.stack([dense, *rows], axis=1).astype(features.dtype)
    interactions = (stacked @ stacked.mT).reshape(len(dense), -1)
    joined = np.concatenate([dense, interactions.astype(dense.dtype)], axis=1)
    return bottom, stacked, _mlp(joined, model["top"])


def _mlp(x: np.ndarray, layers: Layers) -> list[np.ndarray]:
    """Each layer's input, and then the output."""
    values = [x]
    for weights, bias in layers[:-1]:
        values.append(nn.relu(nn.linear(values[-1], weights, bias)))
    return [*values, nn.linear(values[-1], *layers[-1])]


def _backward(
    values: list[np.ndarray], layers: Layers, gradient: np.ndarray, rate: float
) -> tuple[np.ndarray, Layers]:
    """From the gradient of `_mlp`'s output: that of its input, and the layers after a step."""
    stepped: Layers = []
    for number, (weights, bias) in reversed(list(enumerate(layers))):
        x, of_output = values[number], gradient
        gradient = (of_output @ weights.T).astype(x.dtype)
        gradient = np.where(x > 0, gradient, 0) if number else gradient
        weights = (weights - rate * (x.T @ of_output)).astype(weights.dtype)
        bias = (bias - rate * of_output.sum(axis=0, dtype=np.float32)).astype(bias.dtype)
        stepped.insert(0, (weights, bias))
    return gradient, stepped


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


def compare(title: str, program: Callable[..., Any], *args: Any, **run_options: Any) -> None:
    sparse, dense = (
        tpusim.run(partial(program, **options), *args, chip=CHIP, **run_options)
        for options in ({}, {"sparse_cores": 0})
    )
    busy = sum(job.record.cycles for job in sparse.sparsecore)
    print(f"{title}\n  tables on the TensorCores: {dense.seconds * 1e3:.2f} ms")
    print(
        f"  tables on the SparseCores: {sparse.seconds * 1e3:.2f} ms, "
        f"{dense.cycles / sparse.cycles:.1f} times as fast; "
        f"{1 - sparse.breakdown['sync_wait'] / busy:.0%} of their time is hidden by dense layers"
    )


def main() -> None:
    model, batches = inputs()
    print(f"{TABLES} tables, batches of {BATCH:,}, bags of {BAG}, on {CHIP}")
    compare(f"the forward pass of {BATCHES} batches", forward, model, batches)
    example = batches[0], Shape((BATCH, 1), "f32")
    compare("a training step with SGD", train, model, *example, donate=0)
    model["accumulators"] = model["tables"]
    compare("a training step with Adagrad", train, model, *example, donate=0)


if __name__ == "__main__":
    main()
