"""What `atom-backend accuracy` prints, around the runner."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from urllib.parse import urlsplit

from rich.console import Console
from rich.table import Table
from rich.text import Text

from atom_backend import envs
from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.catalog import BadCases
from atom_backend.tools.accuracy.flags import read_flags, values_of
from atom_backend.tools.accuracy.output_folder import claimed, set_aside
from atom_backend.tools.accuracy.processes import interruptible
from atom_backend.tools.accuracy.ranks import gpu_count
from atom_backend.tools.accuracy.redaction import Secrets
from atom_backend.tools.accuracy.reports import printable, write_reports
from atom_backend.tools.accuracy.results import Check, Result, Status
from atom_backend.tools.accuracy.runner import Runner
from atom_backend.tools.accuracy.servers import Progress

_PROGRESS_LINE_S = 20


def list_cases(cases: Sequence[Case], console: Console) -> None:
    table = Table("case", "level", "engine", "model", "task", "threshold", "baseline", box=None, pad_edge=False)
    for case in cases:
        baseline = f"{case.baseline.value:g}" if case.baseline else ""
        table.add_row(
            case.name, case.level, case.engine, Text(printable(case.model)), case.task, f"{case.threshold:g}", baseline
        )
    console.print(table)


def base_url(option: str, url: str | None, key: envs.Text) -> str | None:
    if url is None:
        return None
    if "@" in url or "?" in url:
        raise BadCases(f"{option} takes an address without a user, password or query; a key goes in {key.name}")
    if not (key.get().isascii() and key.get().isprintable()):
        raise BadCases(f"{key.name} must be one line of ASCII text")
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(base)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return base
    except ValueError:
        pass
    raise BadCases(f"{option} is {url!r}; give an address such as http://127.0.0.1:8000")


@contextmanager
def showing_progress(console: Console, name: str) -> Iterator[Progress]:
    """A spinner on a terminal, and a line now and then in a log."""
    if console.is_terminal:
        with console.status(name) as status:
            yield lambda text: status.update(Text(f"{name}: {printable(text)}"))
        return
    last_step, last_time = "", 0.0

    def report(text: str) -> None:
        nonlocal last_step, last_time
        step = text.partition(",")[0]
        if step != last_step or time.monotonic() > last_time + _PROGRESS_LINE_S:
            last_step, last_time = step, time.monotonic()
            console.print(f"{name}: {printable(text)}", soft_wrap=True)

    yield report


def _print_check(check: Check, console: Console) -> None:
    line = printable(f"  {check.label:8}{check.name}: {check.detail}")
    console.print(line, style="" if check.passed else "red", soft_wrap=True)


def _print_result(result: Result, console: Console) -> None:
    style = "" if result.status == Status.PASSED else "red"
    console.print(f"{result.case.name}: {result.status.label}, in {result.seconds:.0f} s", style=style)
    lines = [f"  {result.reason}"] if result.stopped else []
    if result.log_tail:
        lines += ["  The end of the log:", *(f"    {line}" for line in result.log_tail.splitlines())]
    console.print(printable("\n".join(lines)), soft_wrap=True)


def _require_gpu(case: Case) -> None:
    interpreted = (os.environ | case.env).get("TRITON_INTERPRET", "") not in ("", "0")
    if not (interpreted or "cpu" in values_of(read_flags(case.args), "--device") or gpu_count(case.env)):
        raise BadCases(f"{case.name} starts a server that needs a GPU, and torch finds none")


def _report(results: Sequence[Result], output: Path, console: Console) -> bool:
    """Whether the reports are in `output`."""
    try:
        write_reports(results, output)
    except OSError as error:
        console.print(f"Cannot write the reports to {output}: {error.strerror}.", style="red", soft_wrap=True)
        with suppress(OSError):
            write_reports(results, elsewhere := Path(mkdtemp(prefix="atom-reports-")))
            console.print(f"The reports so far are in {elsewhere}.", soft_wrap=True)
        return False
    return True


def run_cases(
    cases: Sequence[Case],
    output: Path,
    console: Console,
    *,
    models: Path | None = None,
    url: str | None = None,
    server_log: Path | None = None,
    stock_url: str | None = None,
) -> Status:
    """The reports are rewritten after each case, and count those still to come as interrupted."""
    url, stock_url = base_url("--url", url, envs.API_KEY), base_url("--stock-url", stock_url, envs.STOCK_API_KEY)
    if (url or stock_url) and len(cases) > 1:
        raise BadCases(f"a server that is already up fits one case, and {len(cases)} are selected")
    if server_log and not (url and os.path.isfile(server_log)):  # noqa: PTH113  Path's may raise
        raise BadCases("--server-log must be the log file of the server at --url")
    if stock_url and (stock_url == url or cases[0].task != "parity"):
        raise BadCases("--stock-url is for the task parity, and must be another server than --url")
    for case in cases:
        if not url or (case.task == "parity" and not stock_url):
            _require_gpu(case)
    secrets = Secrets(cases)
    results = [Result(secrets.hide_in_case(case), stopped=Status.INTERRUPTED, reason="did not run") for case in cases]
    with interruptible(), TemporaryDirectory(prefix="atom-models-") as scratch, ExitStack() as stack:
        try:
            stack.enter_context(claimed(output))
            set_aside(output, [case.name for case in cases], in_use=server_log)
            write_reports(results, output)
        except BlockingIOError:
            raise BadCases(f"another run is writing to {output}; give this one its own --output") from None
        except OSError as error:
            raise BadCases(f"cannot write to {output}: {error.strerror}") from None
        if url and not server_log:
            console.print("Without --server-log nothing shows that atom ran, so the case cannot pass.", soft_wrap=True)
        runner = Runner(output, models or Path(scratch), secrets, url, server_log, stock_url)
        for place, case in enumerate(cases):
            with showing_progress(console, case.name) as runner.progress:
                results[place] = runner.run(case, lambda check: _print_check(check, console))
            reported = _report(results, output, console)
            _print_result(results[place], console)
            if results[place].status == Status.INTERRUPTED:
                break
    passed = sum(result.status == Status.PASSED for result in results)
    where = f" The reports and logs are in {output}." if reported else ""
    console.print(f"{passed} of {len(results)} passed.{where}", soft_wrap=True)
    return max(Status.PASSED if reported else Status.ERROR, *(result.status for result in results))
