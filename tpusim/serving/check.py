"""Runs a model's phases with its real weights, on the simulated chip and in PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tpusim import chips, host
from tpusim.chips import Chip
from tpusim.quantizer.quantize import with_recipe
from tpusim.quantizer.recipe import Recipe
from tpusim.runtime.run import run
from tpusim.serving.attention import use_flash_attention
from tpusim.serving.checkpoints import Checkpoint, quietly
from tpusim.serving.costs import formats_of
from tpusim.serving.phases import Phase, Server, Workload

MAX_TOKENS = 64
TOLERANCE = 1e-3  # of the largest logit; sums in another order move a deep model by about 1e-5

_BYTES_PER_PARAMETER = 10  # in f32 and in bf16, and a quantised copy being made


def check(
    checkpoint: Checkpoint, chip: Chip, recipes: Sequence[Recipe], workload: Workload
) -> dict[str, Any]:
    """In float32 at the highest precision the two must agree. The timed formats are only reported.

    The reference has transformers' plain attention.
    """
    parameters = checkpoint.without_weights().num_parameters()
    host.require_memory(parameters * _BYTES_PER_PARAMETER, f"checking {checkpoint.name}")
    workload = Workload(min(workload.tokens, MAX_TOKENS), workload.new_tokens)
    roomy = chips.chip(chip, hbm_bytes=max(chip.hbm_bytes, parameters * _BYTES_PER_PARAMETER))
    with quietly():
        model = checkpoint.with_weights(torch.float32)
        plain = Server(model, workload).phases(1)
        wanted = {name: x.program(*x.arguments)[0] for name, x in plain.items()}

        def errors(phases: dict[str, Phase], recipe: Recipe, precision: str) -> dict[str, float]:
            found = {}
            for name, (program, arguments, _) in phases.items():
                narrow = with_recipe(program, recipe)
                output = run(narrow, *arguments, chip=roomy, precision=precision).output[0]
                gap = np.abs(output.astype(np.float32) - wanted[name]).max()
                found[name] = float(gap / max(np.abs(wanted[name]).max(), np.finfo("f4").tiny))
            return found

        use_flash_attention(model)
        exact = errors(Server(model, workload).phases(1), Recipe(None, None), "highest")
        use_flash_attention(model := checkpoint.with_weights(torch.bfloat16))
        phases = Server(model, workload).phases(1)
        formats = [formats_of(x) | {"errors": errors(phases, x, "default")} for x in recipes]
    ok = all(error <= TOLERANCE for error in exact.values())
    figures = {"tokens": workload.tokens, "tolerance": TOLERANCE, "errors": exact}
    return {"ok": ok, **figures, "formats": formats}
