"""The `atom-backend` command. Kernels are imported late, because Triton reads TRITON_INTERPRET on import."""

import os
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console

app = typer.Typer(
    help="Check and time the MLA attention kernels on this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _console() -> Console:
    """Rows stay whole in a log file, which has no width."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def _refuse(reason: str) -> NoReturn:
    typer.echo(f"Error: {reason}", err=True)
    raise typer.Exit(2)


@app.command()
def check() -> None:
    """Run prefill, merge, decode, top-k and sparse attention on a small request, and compare with references."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    from atom_backend.check import run_check

    raise typer.Exit(0 if run_check(_console()) else 1)


@app.command()
def bench(
    ops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OP",
            help="decode, decode_page1, ragged, extend, prefill, merge, topk, sparse_decode, sparse_prefill "
            "or training. Default: all.",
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
) -> None:
    """Time our kernels beside those of every installed engine, after checking each result. Needs a GPU."""
    from atom_backend.bench.runner import CannotRun, run_bench

    try:
        passed = run_bench(ops or [], cases or [], name_filter, json_path, _console())
    except CannotRun as error:
        _refuse(str(error))
    raise typer.Exit(0 if passed else 1)
