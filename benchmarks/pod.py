"""How long a pod's training step and its plans take to simulate, and collectives beside silicon."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import release
from benchmarks.fairness import in_a_fresh_process, seconds
from benchmarks.rows import MILLISECONDS, Row, Unit, at_most, within
from tpusim import pod

TINY = dict(
    topology="4x4x4",
    sequence=128,
    plan=dict(topology=64, sequence=128, tensor=1, pipeline=1),
    commit="HEAD",
)
CONFIG = Path(__file__).parents[1] / "examples" / "llama3_70b.json"
MICROSECONDS: Unit = ("us", 1e-6)
TIMES: Unit = ("times", 1)
# From "How to Scale Your Model": bf16 arrays on an axis of four v5e chips.
GATHERS = (((2048, 8192), 680e-6), ((256, 256), 8e-6))
TWISTS = (("4x4x8", 1.63), ("4x8x8", 1.31))  # Jouppi et al., ISCA 2023
RELEASE = "5c3edbf"
PLAN = dict(topology=256)
# For any release. A small step comes first, so that Numba's code is compiled and loaded.
TIMED_PLAN = """
import time
from tpusim import pod
small = dict(model_type="gpt2", n_layer=1, n_embd=128, n_head=2, n_positions=128, vocab_size=256)
pod.step(small, topology="2x2")
start = time.process_time()
pod.plan({config!r}, chip="v5p", **{plan!r})
print(time.process_time() - start)
"""


def measure(
    topology: str = "16x20x28",
    sequence: int = 4096,
    plan: dict[str, int] = PLAN,
    commit: str = RELEASE,
) -> Iterator[Row]:
    _step_seconds("4x4x4", 128)  # fills Numba's cache
    name = f"Llama-3-70B, a training step on v5p {topology}, compilation included"
    took = in_a_fresh_process(_step_seconds, topology, sequence)
    yield Row(name, MILLISECONDS, took, target=within(30, "30 s"))
    yield _plan_row(plan, commit)
    for (rows, columns), real in GATHERS:
        ours = pod.collective("all_gather", 2 * rows * columns, "v5e", "4x4", "x").seconds
        name = f"all-gather of bf16[{rows}, {columns}], simulated vs silicon"
        yield Row(name, MICROSECONDS, ours, real)
    for shape, real in TWISTS:
        plain, twisted = (
            pod.collective("all_to_all", 2**30, "v4", shape + twist).seconds
            for twist in ("", "_twisted")
        )
        name = f"all-to-all, gain from twisting {shape}, vs silicon"
        yield Row(name, TIMES, plain / twisted, real)


def _plan_row(plan: dict[str, int], commit: str) -> Row:
    name = f"Llama-3-70B, every plan on {plan['topology']} v5p chips, CPU time, vs release {commit}"
    script = TIMED_PLAN.format(config=str(CONFIG.resolve()), plan=plan)
    ours = release.figure_of(script)
    try:
        with release.exported(commit) as folder:
            return Row(name, MILLISECONDS, ours, release.figure_of(script, folder), at_most(1 / 4))
    except release.NoRelease as reason:
        return Row(name, MILLISECONDS, ours, skipped=str(reason))


def _step_seconds(topology: str, sequence: int) -> float:
    work = partial(pod.step, CONFIG, chip="v5p", topology=topology, sequence=sequence, tensor=4)
    return seconds(work)
