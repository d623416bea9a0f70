"""Takes each case from starting its servers to stopping them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from atom_backend import envs
from atom_backend.tools.accuracy import identity, lm_evaluation, parity
from atom_backend.tools.accuracy.cases import DENSE_MODELS, Case
from atom_backend.tools.accuracy.clients import CLIENTS
from atom_backend.tools.accuracy.kernel_checks import KernelWatch, decision_in
from atom_backend.tools.accuracy.models import write_model
from atom_backend.tools.accuracy.output_folder import folder_name
from atom_backend.tools.accuracy.processes import log_tail, read_log, uninterrupted
from atom_backend.tools.accuracy.ranks import Node, nodes_for
from atom_backend.tools.accuracy.redaction import Secrets
from atom_backend.tools.accuracy.results import Check, Result, Status
from atom_backend.tools.accuracy.servers import NeverCameUp, Progress, Server, start_server, with_atom


@dataclass
class Runner:
    output: Path
    models: Path
    secrets: Secrets
    url: str | None = None  # of a server with atom that is already up
    server_log: Path | None = None
    stock_url: str | None = None
    progress: Progress = lambda _: None

    def run(self, case: Case, show: Callable[[Check], None]) -> Result:
        """Whatever happens, Ctrl-C included, becomes a result, and it holds no secret."""
        result, started, servers = Result(self.secrets.hide_in_case(case)), time.monotonic(), list[Server]()
        hide, reason, log_path = self.secrets.hide, "", None
        with TemporaryDirectory(prefix="atom-case-") as private:  # only its owner can read what programs write there
            try:
                with ExitStack() as stack:
                    for check in self._checks(case, Path(private), servers, stack):
                        result.checks.append(replace(check, detail=hide(check.detail)))
                        show(result.checks[-1])
            except KeyboardInterrupt:
                result.stopped, reason = Status.INTERRUPTED, "interrupted"
            except identity.WrongServer as error:
                result.stopped, reason = Status.REFUSED, str(error)
            except NeverCameUp as error:
                result.stopped, reason, log_path = Status.NEVER_CAME_UP, str(error), error.log_path
            except lm_evaluation.LmEvalFailed as error:
                result.stopped, reason, log_path = Status.ERROR, str(error), error.log_path
            except Exception as error:
                result.stopped, reason = Status.ERROR, f"{type(error).__name__}: {error}"
                log_path = next((server.log_path for server in servers if server.client.url in reason), None)
            for server in servers:
                if server.first_exit and result.stopped != Status.INTERRUPTED:  # any other error only followed from it
                    result.stopped, (reason, log_path) = result.stopped or Status.ERROR, server.first_exit
                    reason = reason if server is servers[0] else f"with the stock backend, {reason}"
            result.reason, result.log_tail = hide(reason)[:1200], log_tail(log_path, hide=hide) if log_path else ""
        result.seconds = time.monotonic() - started
        return result

    def _checks(self, case: Case, private: Path, servers: list[Server], stack: ExitStack) -> Iterator[Check]:
        folder, settings = self.output / folder_name(case.name), case.parity
        if case.task == "lm-eval":
            lm_evaluation.program()  # before a server takes minutes to start

        logs = stack.enter_context(ExitStack())  # they are copied until the servers have stopped

        def start(name: str, flags: Sequence[str], ranks: int) -> Server:
            if not find_spec(case.engine):
                raise NeverCameUp(f"{case.engine} is not installed in this environment; --engine picks another's cases")
            model, started = self._model(case), list[Server]()
            nodes = stack.enter_context(nodes_for(case.engine, ranks, Node(flags, case.env), private))
            for rank, node in enumerate(nodes):
                log = private / (f"{name}-rank{rank}.log" if rank else f"{name}.log")
                with uninterrupted():
                    server = start_server(case.engine, model, *node, log, profile_folder=private / f"{name}.profile")
                    stack.callback(server.stop)
                    self.secrets.add(server.client.admin_key)
                    logs.enter_context(self.secrets.copying_log(log, folder / log.name))
                started.append(server)
            leader = started[0]
            leader.ranks, leader.followers = ranks, started[1:]
            if leader.followers:
                stack.enter_context(leader.stopping_together())
            return leader

        def running(url: str, key: envs.Text, log: Path | None = None) -> Server:
            return Server(CLIENTS[case.engine](url, api_key=key.get()), log)

        if self.url:
            ours = running(self.url, envs.API_KEY, self.server_log)
        else:
            ours = start("atom", with_atom(case.args), case.ranks)
        servers.append(ours)
        if case.task == "parity":  # the models are small, so both servers start at once
            if self.stock_url:
                stock = running(self.stock_url, envs.STOCK_API_KEY)
            elif settings.stock_args is None:
                stock = start("stock", case.args, case.ranks)
            else:
                stock = start("stock", settings.stock_args, 1)
            servers.append(stock)

        def starting(text: str) -> None:
            if any(server.first_exit for server in servers):
                raise NeverCameUp("a rank exited")
            self.progress(text)

        ours.wait_until_ready(case.start_timeout_s, starting, self.secrets.hide)
        if self.url:
            identity.check_model(ours.client, case)
        watch = KernelWatch(ours, folder)

        if case.task == "parity":
            self._wait_for_stock(stock, case, starting)
            if self.stock_url:
                identity.check_model(stock.client, case)
                identity.check_distinct(ours.client, stock.client, case)
            judge = self._judge(case, stock)
            yield from parity.evaluate(settings, case.threshold, ours.client, stock.client, judge, self.progress)
            profiled = parity.random_prompts([min(settings.prompt_lengths), max(settings.prompt_lengths)], seed=3)
        else:
            yield lm_evaluation.evaluate(case, ours.client, private, folder, self.secrets, self.progress)
            profiled = [list(range(100, 105)), list(range(200, 500))]
        self.progress("looking for our kernels")
        # A released model may be a hybrid, whose other layers run the engine's kernels.
        only_ours = case.task == "parity" and settings.only_our_kernels
        sharded_model = case.random_model if settings.sharded_prefill else None
        yield from watch.checks(profiled, only_ours=only_ours, sharded_model=sharded_model)

    def _model(self, case: Case) -> str:
        if not (name := case.random_model):
            return case.model
        folder = (self.models / name).absolute()
        if not folder.exists():  # a running server may have mapped the weights that are there
            self.progress(f"writing {case.model}")
            write_model(name, folder.with_name(f".{name}")).rename(folder)
        return str(folder)

    def _wait_for_stock(self, stock: Server, case: Case, progress: Progress) -> None:
        try:
            stock.wait_until_ready(
                case.start_timeout_s, lambda text: progress(f"stock server {text}"), self.secrets.hide
            )
        except NeverCameUp as error:
            raise NeverCameUp(f"with the stock backend, {error}", error.log_path) from None
        if stock.log_path and decision_in(read_log(stock.log_path)):
            raise ValueError("the stock server runs atom too; give the case parity.stock_args without it")

    def _judge(self, case: Case, stock: Server) -> parity.Judge:
        """In float32 a sparse model would pick other keys than its fp8 indexer, so the stock server judges those."""
        if case.random_model not in DENSE_MODELS:
            return stock.client.score
        from atom_backend.tools.accuracy.models.dense import Float32Judge
        from atom_backend.tools.accuracy.models.kimi import AS_V3

        return Float32Judge(Path(self._model(case), AS_V3 if case.random_model == "kimi" else ""))
