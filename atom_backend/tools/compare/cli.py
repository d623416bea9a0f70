"""The options of `atom-backend compare`."""

from pathlib import Path
from typing import Annotated

import typer

from atom_backend.tools.console import open_console


def compare(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND",
            help="The server's command line, with or without atom. Its model may be rank:v3 or rank:v32.",
        ),
    ] = None,
    loads: Annotated[
        list[str] | None,
        typer.Option(
            "--load",
            metavar="NAME",
            help="chat, long, agent or a JSONL file of prompts. Repeatable. Default: all three.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Requests at once, instead of each load's own number.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Requests in a repeat, instead of each load's own number.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="How often each server gets each load.")] = 3,
    together: Annotated[
        bool, typer.Option("--together", help="Keep both servers up and let them take turns. Both must fit in memory.")
    ] = False,
    control: Annotated[bool, typer.Option("--control", help="Compare stock with stock, to see the noise.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, max=61, help="Of rank:v3 or rank:v32. Default: 16.")] = None,
    url: Annotated[
        str | None, typer.Option(help="A running server with atom. Its key, if any, is in ATOM_API_KEY.")
    ] = None,
    stock_url: Annotated[
        str | None, typer.Option(help="A running stock server. Its key, if any, is in ATOM_STOCK_API_KEY.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="vllm or sglang, if the running servers do not say.")
    ] = None,
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports and logs go.")] = Path("compare-out"),
) -> None:
    """Give a stock server and one with atom the same loads, and report their latency, throughput and agreement."""
    from atom_backend.tools.accuracy.catalog import BadCases
    from atom_backend.tools.compare.command import Options, run_compare
    from atom_backend.tools.compare.loads import BadLoad
    from atom_backend.tools.launch_command import BadCommand

    options = Options(
        words=words or [],
        loads=loads or [],
        concurrency=concurrency,
        requests=requests,
        repeats=repeats,
        together=together,
        control=control,
        layers=layers,
        url=url,
        stock_url=stock_url,
        engine=engine and engine.lower(),
        output=output,
    )
    try:
        status = run_compare(options, open_console())
    except (BadCases, BadCommand, BadLoad) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(status)
