"""`tpusim pod`: a collective, a training step, and a ranking of the ways to shard one."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tpusim.cli.executors import executor_for
from tpusim.cli.options import AsJson, Plot, file_option, swept_space
from tpusim.cli.sweep_options import Jobs, Scheduler, SweepOptions, report, with_sweep_options
from tpusim.cli.terminal import status
from tpusim.errors import Error
from tpusim.report import TRACE_SUFFIXES

app = typer.Typer(rich_markup_mode=None, help="Many chips: collectives and sharding plans.")

Config = Annotated[
    str, Argument(metavar="CONFIG", help="A Hugging Face config.json, or its folder.")
]
Chip = Annotated[str, Option("--chip", metavar="CHIP", help="A preset's name, or a chip file.")]
Topology = Annotated[
    str | None, Option(metavar="SLICE", help="Such as 8x16, 4x4x8 or 4x4x8_twisted.")
]
DeadLinks = Annotated[
    list[str] | None, Option("--dead-link", metavar="LINK", help="Such as 0,3+x. Repeatable.")
]
SlowLinks = Annotated[
    list[str] | None,
    Option("--slow-link", metavar="LINK=SHARE", help="Such as 0,3+x=0.5. Repeatable."),
]
Batch = Annotated[int | None, Option(metavar="N", help="Sequences in a step: one for each chip.")]
Sequence = Annotated[int | None, Option(metavar="N", help="Tokens in a sequence.")]
Microbatch = Annotated[int | None, Option(metavar="N", help="Sequences in a pass: the fastest.")]
Recompute = Annotated[
    bool | None, Option(help="Run each layer again in the backward pass, to save memory.")
]
_NAMES = "NAME,NAME"
Keep = Annotated[
    str | None, Option(metavar=_NAMES, help="Activations to keep in HBM, such as context; or all.")
]
RecomputeOnly = Annotated[
    str | None, Option(metavar=_NAMES, help="Recompute these, such as mlpwi, and no others.")
]
Offload = Annotated[
    str | None,
    Option(metavar=_NAMES, help="Activations to send to the host, and optimizer; or all, or none."),
]
Dtype = Annotated[str, Option(metavar="bf16|fp8", help="Of the layers' matmuls.")]
WeightDtype = Annotated[str, Option(metavar="f32|bf16", help="Of the optimizer's state.")]
Overlap = Annotated[bool, Option(help="Communicate while computing.")]
Size = Annotated[int | None, Option(metavar="N", help="The chips along this axis of the mesh.")]
Sizes = Annotated[str | None, Option(metavar="N,N", help="The sizes to try for this axis.")]


@app.command()
@with_sweep_options
def collective(
    options: SweepOptions,
    op: Annotated[
        str, Argument(help="all_gather, reduce_scatter, all_reduce, all_to_all or permute.")
    ],
    size: Annotated[str, Argument(help="Of the whole array, such as 64MiB or 1e9.")],
    chip: Chip = "v5e",
    topology: Topology = None,
    axes: Annotated[
        str | None, Option(metavar="AXES", help="Such as xy or x:4. All by default.")
    ] = None,
    dead_links: DeadLinks = None,
    slow_links: SlowLinks = None,
) -> None:
    """Time a collective as transfers on the links of a slice.

    Try: tpusim pod collective all_reduce 64MiB --chip v5p --topology 4x4x4
    """
    from tpusim import pod

    settings: dict[str, object] = {"op": op, "nbytes": _bytes(size), "axes": axes}
    settings |= _slice(chip, topology, dead_links, slow_links)
    space = swept_space(options.sweep)
    if "size" in space:
        space["nbytes"] = [_bytes(str(each)) for each in space.pop("size")]
    options.run(pod.collective, settings, space)


@app.command()
@with_sweep_options
def step(
    options: SweepOptions,
    config: Config,
    chip: Chip = "v5e",
    topology: Topology = None,
    batch: Batch = None,
    sequence: Sequence = None,
    data: Size = None,
    fsdp: Size = None,
    tensor: Size = 1,
    pipeline: Size = 1,
    expert: Size = 1,
    microbatch: Microbatch = None,
    recompute: Recompute = None,
    recompute_only: RecomputeOnly = None,
    keep: Keep = None,
    offload: Offload = None,
    dtype: Dtype = "bf16",
    weight_dtype: WeightDtype = "f32",
    overlap: Overlap = True,
    dead_links: DeadLinks = None,
    slow_links: SlowLinks = None,
    trace: Annotated[Path | None, file_option("Save a trace for Perfetto.")] = None,
) -> None:
    """Simulate one training step of a transformer. Spare chips go to --fsdp.

    Try: tpusim pod step config.json --chip v5p --topology 4x4x8 --tensor 4
    """
    from tpusim import pod
    from tpusim.io.outputs import require_writable

    settings = _slice(chip, topology, dead_links, slow_links)
    settings |= dict(data=data, fsdp=fsdp, tensor=tensor, pipeline=pipeline, expert=expert)
    settings |= dict(microbatch=microbatch, overlap=overlap, dtype=dtype, weight_dtype=weight_dtype)
    settings |= _activations(keep, recompute, recompute_only, offload)
    settings |= dict(config=config, batch=batch, sequence=sequence)
    space = swept_space(options.sweep)
    if trace and space:
        raise Error("--trace saves one step; leave out --sweep")
    if trace:
        require_writable(trace, TRACE_SUFFIXES)

    def traced(**given: Any) -> pod.Step:
        assert trace
        (found := pod.step(**given)).save_trace(trace)
        return found

    options.run(traced if trace else pod.step, settings, space)


@app.command()
def plan(
    config: Config,
    chip: Chip = "v5e",
    topology: Topology = None,
    batch: Batch = None,
    sequence: Sequence = None,
    data: Sizes = None,
    fsdp: Sizes = None,
    tensor: Sizes = None,
    pipeline: Sizes = None,
    expert: Sizes = None,
    microbatch: Microbatch = None,
    recompute: Recompute = None,
    recompute_only: RecomputeOnly = None,
    keep: Keep = None,
    offload: Offload = None,
    dtype: Dtype = "bf16",
    weight_dtype: WeightDtype = "f32",
    overlap: Overlap = True,
    dead_links: DeadLinks = None,
    slow_links: SlowLinks = None,
    by: Annotated[
        str, Option(metavar="seconds|utilization|hbm_bytes", help="The order.")
    ] = "seconds",
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    plot: Plot = None,
) -> None:
    """Rank the ways to shard a transformer's training over a slice.

    Try: tpusim pod plan config.json --chip v5p --topology 256
    """
    from tpusim import pod

    pod.Plan([], []).ranked(by)  # refuses a wrong order before the search
    axes = dict(data=data, fsdp=fsdp, tensor=tensor, pipeline=pipeline, expert=expert)
    settings = {axis: _sizes(axis, text) for axis, text in axes.items() if text is not None}
    passes = dict(microbatch=microbatch, overlap=overlap, dtype=dtype, weight_dtype=weight_dtype)
    given: dict[str, Any] = _slice(chip, topology, dead_links, slow_links) | settings | passes
    given |= _activations(keep, recompute, recompute_only, offload)

    def search() -> pod.Plan:
        with status("simulating layouts"), executor_for(scheduler, jobs) as executor:
            found = pod.plan(config, batch=batch, sequence=sequence, executor=executor, **given)
        return found.ranked(by)

    report(search, as_json, plot)


def _slice(
    chip: str, topology: str | None, dead: list[str] | None, slow: list[str] | None
) -> dict[str, object]:
    shares = {}
    for text in slow or []:
        link, _, share = text.partition("=")
        try:
            shares[link] = float(share)
        except ValueError:
            fix = "give a link and a share, as in 0,3+x=0.5"
            raise Error(f"--slow-link is {text!r:.40}; {fix}") from None
    return dict(chip=chip, topology=topology, dead_links=dead or (), slow_links=shares)


def _activations(
    keep: str | None, recompute: bool | None, only: str | None, offload: str | None
) -> dict[str, object]:
    if only is not None and recompute is False:
        raise Error("--no-recompute contradicts --recompute-only; leave one out")
    return dict(keep=keep, recompute=recompute if only is None else only, offload=offload)


def _bytes(text: str) -> float:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return float(text)
    except ValueError:
        try:
            return int(TypeAdapter(ByteSize).validate_python(text))
        except ValidationError:
            raise Error(f"the size is {text!r:.40}; give bytes, such as 64MiB or 1e9") from None


def _sizes(axis: str, text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise Error(f"--{axis} is {text!r:.40}; give whole numbers, such as 1,4,8") from None
