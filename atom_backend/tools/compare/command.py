"""What `atom-backend compare` checks, prints and stores, around the runner."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from atom_backend import envs
from atom_backend.tools.accuracy.command import base_url, showing_progress
from atom_backend.tools.accuracy.output_folder import claimed, set_aside
from atom_backend.tools.accuracy.processes import interruptible, log_tail, uninterrupted
from atom_backend.tools.accuracy.reports import printable
from atom_backend.tools.accuracy.results import Status
from atom_backend.tools.accuracy.servers import NeverCameUp
from atom_backend.tools.compare.benchmark_client import BenchmarkClient, LoadFailed
from atom_backend.tools.compare.loads import LOADS, Load, choose_load
from atom_backend.tools.compare.reports import number, print_report, write_reports
from atom_backend.tools.compare.results import ATOM, METRICS, STOCK, Comparison, Figures
from atom_backend.tools.compare.runner import Runner
from atom_backend.tools.compare.sides import Launched, Running
from atom_backend.tools.launch_command import EXAMPLE, BadCommand, read_command

_LOGS, _CLIENT_LOG, _PLOT = "logs", "client.log", "plot.png"


@dataclass(frozen=True)
class Options:
    words: Sequence[str]
    loads: Sequence[str]
    concurrency: int | None
    requests: int | None
    repeats: int
    together: bool
    control: bool
    layers: int | None
    url: str | None
    stock_url: str | None
    engine: str | None
    output: Path


def _source(options: Options, private: Path) -> Launched | Running:
    url = base_url("--url", options.url, envs.API_KEY)
    stock_url = base_url("--stock-url", options.stock_url, envs.STOCK_API_KEY)
    if options.words and not (url or stock_url or options.engine):
        command, logs = read_command(options.words), options.output / _LOGS
        return Launched(command, private, logs, options.together, options.control, options.layers)
    if url and stock_url and not (options.words or options.control or options.layers):
        return Running({STOCK: stock_url, ATOM: url}, options.engine)
    raise BadCommand(
        f"give either a server's command after --, as in {EXAMPLE}, or both --stock-url and --url. "
        "--control and --layers go with a command, and --engine with the addresses"
    )


def run_compare(options: Options, console: Console) -> Status:
    """The reports are rewritten after each pass."""
    loads = [choose_load(name, options.concurrency, options.requests) for name in dict.fromkeys(options.loads or LOADS)]
    output = options.output
    with interruptible(), TemporaryDirectory(prefix="atom-compare-") as private, ExitStack() as stack:
        source = _source(options, Path(private))
        comparison, hide = source.comparison(), source.secrets.hide
        try:
            stack.enter_context(claimed(output))
            set_aside(output, [_LOGS], also=[_PLOT, f"{_LOGS}/{_CLIENT_LOG}"])
            write_reports(comparison, output, hide)
        except BlockingIOError:
            raise BadCommand(f"another run is writing to {output}; give this one its own --output") from None
        except OSError as error:
            raise BadCommand(f"cannot write to {output}: {error.strerror}") from None
        if not (can_plot := find_spec("matplotlib")):
            console.print("There will be no plot, which needs matplotlib: pip install 'atom-backend[plot]'")
        status = _measure(comparison, source, loads, options, Path(private), console)
        with uninterrupted():
            write_reports(comparison, output, hide)
            print_report(comparison, console, hide)
            if can_plot and any(load.repeats[STOCK] for load in comparison.loads):
                from atom_backend.tools.compare.plot import draw

                draw(comparison, hide).savefig(output / _PLOT, dpi=120)
    console.print(f"The reports and logs are in {output}.", soft_wrap=True)
    return status


def _measure(
    comparison: Comparison,
    source: Launched | Running,
    loads: Sequence[Load],
    options: Options,
    private: Path,
    console: Console,
) -> Status:
    """Whatever happens, Ctrl-C included, becomes the comparison's status."""
    hide, log = source.secrets.hide, private / _CLIENT_LOG

    def record(name: str, figures: Figures) -> None:
        write_reports(comparison, options.output, hide)
        shown = ", ".join(f"{metric.title} {number(figures[metric.key])} {metric.unit}" for metric in METRICS)
        console.print(printable(hide(f"{name}: {shown}")), soft_wrap=True)

    try:
        with ExitStack() as stack:
            progress = stack.enter_context(showing_progress(console, comparison.engine))
            with uninterrupted():
                client = BenchmarkClient(comparison.engine, private, log)
                stack.enter_context(source.secrets.copying_log(log, options.output / _LOGS / log.name))
                stack.callback(client.process.stop)
            comparison.gpu = _gpu_name() if isinstance(source, Launched) else None
            Runner(comparison, client, options.repeats, lambda text: progress(hide(text)), record).run(source, loads)
    except KeyboardInterrupt:
        status, comparison.reason = Status.INTERRUPTED, "The finished repeats are kept."
    except (NeverCameUp, LoadFailed) as error:
        status = Status.NEVER_CAME_UP if isinstance(error, NeverCameUp) else Status.ERROR
        comparison.reason = hide(str(error))[:1200]
        comparison.log_tail = log_tail(error.log_path, hide=hide) if error.log_path else ""
    except Exception as error:
        status, comparison.reason = Status.ERROR, hide(f"{type(error).__name__}: {error}")[:1200]
    else:
        comparison.status = "finished"
        agreements = filter(None, (load.agreement() for load in comparison.loads))
        return Status.FAILED if any(each.mean_difference is None for each in agreements) else Status.PASSED
    comparison.status = status.label
    return status


def _gpu_name() -> str | None:
    """Takes no memory on the GPU."""
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None
