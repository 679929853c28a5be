"""`tpusim model`: what a Hugging Face model costs, from its config alone."""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tpusim.cli.executors import executor_for
from tpusim.cli.options import AsJson, file_option, split_values
from tpusim.cli.sweep_options import Jobs, Scheduler
from tpusim.cli.terminal import show, show_json, status
from tpusim.errors import Error
from tpusim.report import PAGE_SUFFIXES, PICTURE_SUFFIXES

if TYPE_CHECKING:
    from tpusim.quantizer.recipe import Recipe

MAX_BATCH, MAX_TOKENS = 1 << 14, 1 << 20

Texts = list[str] | None


def model(
    name: Annotated[
        str,
        Argument(metavar="NAME_OR_FOLDER", help="A name on the hub, a folder or a config.json."),
    ],
    chip: Annotated[
        Texts, Option("--chip", metavar="A,B", help="Chips or TOML files; v5e by default.")
    ] = None,
    batch: Annotated[Texts, Option(metavar="1,8", help="Batch sizes; 1 by default.")] = None,
    tokens: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MAX_TOKENS, help="In each prompt; 512 by default."),
    ] = None,
    new_tokens: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MAX_TOKENS, help="More for the KV cache; 128 by default."),
    ] = None,
    weights: Annotated[
        Texts, Option(metavar="A,B", help="Formats: bf16 (the default), int8, int4, e4m3, fp4, ...")
    ] = None,
    activations: Annotated[
        str | None, Option(metavar="FORMAT", help="Quantise these too, beside narrow weights.")
    ] = None,
    block: Annotated[
        int | None, Option(metavar="N", min=1, help="Give each N elements of a sum a scale.")
    ] = None,
    keep: Annotated[
        Texts, Option(metavar="A,B", help="Layers to leave in bf16, such as lm_head or '*.mlp'.")
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check", help="Download the weights, compare with PyTorch, and exit with 1 if not."
        ),
    ] = False,
    as_json: AsJson = False,
    html: Annotated[Path | None, file_option("Save a page: .html.")] = None,
    plot: Annotated[
        Path | None, file_option("Save a plot of latency against throughput: .png or .svg.")
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
) -> None:
    """Time a Hugging Face model's prefill and decode, with no weights, and see whether it fits."""
    from tpusim.chips import chip as load_chip
    from tpusim.importers.pytorch import needing_torch
    from tpusim.io.outputs import atomic_write, require_writable
    from tpusim.report import serving

    for path, suffixes in ((html, PAGE_SUFFIXES), (plot, PICTURE_SUFFIXES)):
        if path:
            require_writable(path, suffixes)
    chips = list(dict.fromkeys(map(load_chip, split_values("--chip", chip) or ["v5e"])))
    batches = list(dict.fromkeys(map(_batch_size, split_values("--batch", batch) or ["1"])))
    formats = split_values("--weights", weights) or ["bf16"]
    recipes = _recipes(formats, activations, block, split_values("--keep", keep))

    with status("simulating"), redirect_stdout(sys.stderr):
        with needing_torch("tpusim model"):
            from tpusim.serving import check as checks
            from tpusim.serving import checkpoints, costs
        checkpoint = checkpoints.find_checkpoint(name)
        workload = costs.workload_for(checkpoint, tokens, new_tokens)
        verdict = checks.check(checkpoint, chips[0], recipes, workload) if check else None
        with executor_for(scheduler, jobs) as executor:
            study = costs.study(checkpoint, chips, batches, recipes, workload, executor)
    study |= {"check": verdict} if verdict else {}

    if html or plot:
        from tpusim.report import serving_page
    if html:
        with atomic_write(html, PAGE_SUFFIXES) as stream:
            serving_page.write_page(stream, study)
    if plot:
        with atomic_write(plot, PICTURE_SUFFIXES) as stream:
            serving_page.plot(study).savefig(stream, format=plot.suffix[1:].lower(), dpi=150)
    if as_json:
        show_json(study)
    else:
        show(serving.report(study))
    if verdict and not verdict["ok"]:
        raise Exit(1)


def _batch_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_BATCH:
        raise Error(f"--batch takes sizes from 1 to {MAX_BATCH:,}, as in 1,8,32, not {text!r:.40}")
    return int(text)


def _recipes(
    weights: list[str], activations: str | None, block: int | None, keep: list[str]
) -> "list[Recipe]":
    """Beside other formats, bf16 is the model as it is."""
    from tpusim.quantizer.recipe import Recipe, checked_recipe

    def narrow(name: str | None) -> str | None:
        return None if name is None or name.lower() in ("bf16", "bfloat16") else name

    if not any(map(narrow, weights)) and (narrow(activations) or block or keep):
        raise Error("--activations, --block and --keep need narrow weights; add --weights int8")
    recipes = (
        checked_recipe(name, narrow(activations), block, keep)
        if narrow(name)
        else Recipe(None, None)
        for name in weights
    )
    return list(dict.fromkeys(recipes))
