"""Runs a deterministic sample of each test's cases, in a process that can be killed."""

import multiprocessing
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.conformance.cases import FAILED, SKIPPED, Outcome, serve

JAX_FILES = (
    "tpu_pallas_test",
    "tpu_ops_test",
    "ops_test",
    "pallas_test",
    "tpu_pallas_pipeline_test",
)
VLLM_FILES = ("ragged_kv_cache_update_v2_test", "ragged_paged_attention_kernel_v3_test")
JAX_SLICE_FILES = (
    "tpu_pallas_distributed_test",
    "tpu_all_gather_test",
    "tpu_pallas_async_test",
    "tpu_splash_attention_kernel_sharded_test",
    "tpu_pallas_interpret_distributed_test",
)
VLLM_SLICE_FILES = ("fused_moe_v1_test", "collectives/all_gather_matmul_kernel_test")
_CASES_PER_PROCESS = 300  # JAX's caches grow


@dataclass(frozen=True)
class Sample:
    chip: str = "v5e"
    engine: str = "fast"
    pattern: str = ""  # a regular expression that a case's name must contain
    cases_per_test: int = 3  # not counting those that the test skips
    limit_seconds: float = 120  # for each case
    topology: str | None = None


class _Worker:
    def __init__(self, checkout: Path, path: Path, sample: Sample) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, checkout, path, sample.chip, sample.engine, sample.topology)
        self._process = context.Process(target=serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.tests: dict[str, list[str]] | None = None
        with suppress(EOFError):  # it has printed why
            self.tests = self.pipe.recv()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def outcomes(checkout: Path, path: Path, sample: Sample) -> Iterator[Outcome]:
    """Cases are taken in the order of a hash of their names, so a larger sample has the smaller."""
    worker, served = _Worker(checkout, path, sample), 0
    try:
        if worker.tests is None:
            yield Outcome(path.stem, f".{path.stem}", path.stem, FAILED, "it cannot be imported")
        for test, cases in (worker.tests or {}).items():
            chosen = [case for case in cases if re.search(sample.pattern, case)]
            remaining = sample.cases_per_test
            for case in sorted(chosen, key=lambda name: zlib.crc32(name.encode())):
                if served >= _CASES_PER_PROCESS:
                    worker.stop()
                    worker, served = _Worker(checkout, path, sample), 0
                try:
                    worker.pipe.send((test, case))
                    if not worker.pipe.poll(sample.limit_seconds):
                        raise TimeoutError(f"it took over {sample.limit_seconds:g} s")
                    outcome = worker.pipe.recv()
                except (EOFError, OSError) as error:
                    outcome = Outcome(path.stem, test, case, FAILED, str(error) or "it crashed")
                    served = _CASES_PER_PROCESS
                yield outcome
                if outcome.verdict != SKIPPED:
                    served, remaining = served + 1, remaining - 1
                if not remaining:
                    break
    finally:
        worker.stop()
