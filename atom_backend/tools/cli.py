"""The `atom-backend` command. Kernels are imported late, because Triton reads TRITON_INTERPRET on import."""

import os
import tempfile
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from atom_backend import envs
from atom_backend.tools.compare.cli import compare
from atom_backend.tools.console import open_console
from atom_backend.tools.explain.cli import explain

app = typer.Typer(
    help="Check and time the MLA attention kernels on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _refuse(reason: str) -> NoReturn:
    typer.echo(f"Error: {reason}", err=True)
    raise typer.Exit(2)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"atom-backend {metadata.version('atom-backend')}")
        raise typer.Exit


@app.callback()
def _check_settings(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    try:
        for setting in vars(envs).values():
            if isinstance(setting, envs.Choice):
                setting.get()
    except envs.BadSetting as error:
        _refuse(str(error))


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


class Level(StrEnum):
    PR = "pr"
    MAIN = "main"
    NIGHTLY = "nightly"


@app.command()
def check(
    engine: Annotated[
        Engine | None,
        typer.Option(case_sensitive=False, help="Then serve a small model in this engine, with atom and without."),
    ] = None,
) -> None:
    """Run prefill, merge, decode, top-k and sparse attention on a small request, and compare with references."""
    import torch

    if not torch.cuda.is_available():
        if engine:
            _refuse("--engine starts a real server, which needs a GPU; without --engine, check runs anywhere")
        os.environ["TRITON_INTERPRET"] = "1"
    from atom_backend.tools.check import run_check

    if not run_check(open_console()):
        raise typer.Exit(1)
    if engine:
        accuracy([f"{engine}-v3-quick"], output=Path(tempfile.mkdtemp(prefix="atom-check-")))


@app.command()
def accuracy(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CASE", help="Names or patterns, and YAML files or folders. Default: the shipped cases."
        ),
    ] = None,
    level: Annotated[
        Level | None, typer.Option(case_sensitive=False, help="Only the cases of this level and those before it.")
    ] = None,
    engine: Annotated[Engine | None, typer.Option(case_sensitive=False, help="Only this engine's cases.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Check the files and list the cases; run none.")] = False,
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports and logs go.")] = Path("accuracy-out"),
    models: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the random models here.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Test this running server. Its key, if any, is in ATOM_API_KEY.")
    ] = None,
    server_log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="That server's log. A pass needs it to show that our kernels ran."),
    ] = None,
    stock_url: Annotated[str | None, typer.Option(help="Compare with this running stock server.")] = None,
) -> None:
    """Start servers with atom, evaluate them, and write JSON, JUnit XML and Markdown reports."""
    from atom_backend.tools.accuracy.catalog import BadCases, select
    from atom_backend.tools.accuracy.command import list_cases, run_cases

    try:
        chosen = select(cases or [], level=level, engine=engine)
        if only_list:
            return list_cases(chosen, open_console())
        status = run_cases(
            chosen, output, open_console(), models=models, url=url, server_log=server_log, stock_url=stock_url
        )
    except BadCases as error:
        _refuse(str(error))
    raise typer.Exit(status)


@app.command()
def warmup(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL | -- COMMAND",
            help="A model's folder, its config.json, or its name on the Hub; or the server's command line.",
        ),
    ],
    tp: Annotated[
        int,
        typer.Option(
            "--tensor-parallel-size",
            "--tp-size",
            "--tp",
            "-tp",
            min=1,
            help="Over how many GPUs the attention heads are divided.",
        ),
    ] = 1,
    dtype: Annotated[str, typer.Option(help="bfloat16 or float16. By default, the model's.")] = "auto",
    kv_cache_dtype: Annotated[str, typer.Option(help="As the server will be given it.")] = "auto",
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="For that mode instead.")] = False,
    gpu: Annotated[
        str | None,
        typer.Option(help="Build without a GPU, for a card such as h200, or a platform such as sm_90 or gfx942."),
    ] = None,
) -> None:
    """Build a model's kernels into the disk caches ahead of time, as for a container image."""
    os.environ.pop("TRITON_INTERPRET", None)
    from atom_backend.tools.gpus import UnknownGpu
    from atom_backend.tools.launch_command import BadCommand, read_command
    from atom_backend.tools.warmup import CannotWarmUp, is_command, run_warmup, run_warmup_for_command

    console = open_console()
    try:
        if not is_command(words):
            run_warmup(
                words[0], console, tp=tp, dtype=dtype, cache=kv_cache_dtype, gpu=gpu, batch_invariant=batch_invariant
            )
        elif (tp, dtype, kv_cache_dtype, batch_invariant) == (1, "auto", "auto", False):
            run_warmup_for_command(read_command(words), console, gpu)
        else:
            _refuse("give one model, or only --gpu and then -- before the server's command, which settles the rest")
    except (CannotWarmUp, BadCommand, UnknownGpu) as error:
        _refuse(" ".join(str(error).split()))  # the Hub's errors have several lines


@app.command()
def bench(
    ops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OP",
            help="decode, decode_page1, decode_fp8q, decode_geometry, invariant, ragged, extend, prefill, merge, "
            "prefill_parts, shared_prefix, prefix_forests, topk, indexer, sparse_decode, sparse_prefill, v4_layers, "
            "sharded_prefill or training. Default: all.",
        ),
    ] = None,
    cases: Annotated[
        list[str] | None,
        typer.Option(
            "--case",
            metavar="NAME",
            help='Time this shape instead of the standard ones, such as "bf16 h32 q2 16x8k+500". Repeatable.',
        ),
    ] = None,
    name_filter: Annotated[
        str, typer.Option("--filter", metavar="TEXT", help="Only the cases whose name contains this text.")
    ] = "",
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Append one JSON line for each case to this file.")
    ] = None,
    on_host: Annotated[
        bool, typer.Option("--host-time", help="Time the host's work for a call outside a graph, not the GPU's.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option("--random", metavar="SEED", help="Time 40 random shapes instead of the standard ones.")
    ] = None,
    only_list: Annotated[bool, typer.Option("--list", help="List the cases and time none. Needs no GPU.")] = False,
) -> None:
    """Time our kernels beside those of every installed engine, after checking each result. Needs a GPU."""
    from atom_backend.tools.bench.runner import CannotRun, list_cases, run_bench

    try:
        if only_list:
            return list_cases(ops or [], cases or [], name_filter, open_console(), seed)
        passed = run_bench(ops or [], cases or [], name_filter, json_path, open_console(), on_host, seed)
    except CannotRun as error:
        _refuse(str(error))
    raise typer.Exit(0 if passed else 1)


@app.command()
def tune(
    heads: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Heads on one GPU, times query tokens. Repeatable. Default: 16, 32, 64, 128."),
    ] = None,
    caches: Annotated[
        list[str] | None, typer.Option("--cache", metavar="FORMAT", help="bf16 or fp8. Default: both.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw heat maps of the sweep.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Measure again the points kept from earlier runs.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Only print the tuning that a server here would use.")] = False,
) -> None:
    """Time split counts and tiles on this GPU, fit decode's policy, and write its table to your folder."""
    from atom_backend.tools.bench.runner import CannotRun
    from atom_backend.tools.tune.command import run_tune, show_tuning

    if show and (heads or caches or plot or fresh):
        _refuse("--show measures nothing; drop it or the other options")
    try:
        if show:
            return show_tuning(open_console())
        passed = run_tune(heads or [], caches or [], plot, fresh, open_console())
    except CannotRun as error:
        _refuse(str(error))
    except KeyboardInterrupt:
        typer.echo("Stopped. Run the same command without --fresh to go on from the finished points.", err=True)
        raise typer.Exit(130) from None
    raise typer.Exit(0 if passed else 1)


app.command()(compare)
app.command()(explain)
