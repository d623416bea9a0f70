"""The options of `atom-backend explain`."""

import json
from typing import Annotated

import typer

from atom_backend.tools.console import open_console


def explain(
    words: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="The server's command line, with or without atom.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(help="Answer for a card such as h200, or a platform such as sm_90. Default: this machine's GPU."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether atom serves a launch command, and with which kernels. Needs no weights and no free GPU."""
    from atom_backend.tools.explain import report
    from atom_backend.tools.explain.engine_process import ask_engine, secrets_of
    from atom_backend.tools.gpus import UnknownGpu, named_gpu
    from atom_backend.tools.launch_command import BadCommand, read_command

    try:
        command, processor = read_command(words), named_gpu(gpu)
        findings = ask_engine(command, processor)
    except (BadCommand, UnknownGpu) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    data = report.as_data(findings, secrets_of(command).hide(command.model), processor)
    open_console().print(json.dumps(data, indent=2) if as_json else "\n".join(report.as_lines(data)), soft_wrap=True)
    raise typer.Exit(0 if data["served"] else 1)
