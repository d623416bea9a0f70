"""Where the two servers come from: started from the operator's command line, or already running."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from atom_backend import envs
from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.clients import CLIENTS, Client, RequestFailed, VllmClient
from atom_backend.tools.accuracy.kernel_checks import decision_in
from atom_backend.tools.accuracy.processes import read_log, uninterrupted
from atom_backend.tools.accuracy.redaction import Secrets
from atom_backend.tools.accuracy.servers import NeverCameUp, Progress, Server, start_server
from atom_backend.tools.compare import rank_models
from atom_backend.tools.compare.results import ATOM, SIDES, STOCK, Comparison
from atom_backend.tools.launch_command import BadCommand, LaunchCommand

START_TIMEOUT_S = 3600
_LISTENING = ("--host", "--port", "--uds", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--enable-ssl-refresh")
_CACHE_SIZE = {"vllm": "--kv-cache-memory-bytes", "sglang": "--max-total-tokens"}
_PROGRAM = {"vllm": ["vllm", "serve"], "sglang": ["python", "-m", "sglang.launch_server", "--model-path"]}
_KEYS = {STOCK: envs.STOCK_API_KEY, ATOM: envs.API_KEY}


def _require_installed(engine: str) -> None:
    if not find_spec(engine):
        raise BadCommand(f"{engine} is not installed in this environment, and compare needs its benchmark client")


def _check_whole_server(command: LaunchCommand) -> None:
    local_ranks = command.value("--data-parallel-size-local") or command.value("-dpl")
    ranks = command.value("--data-parallel-size") or command.value("-dp")
    if (
        command.value("--nnodes") not in (None, "1")
        or command.value("--headless") not in (None, "False")
        or command.value("--disaggregation-mode") not in (None, "null")
        or (local_ranks and local_ranks != (ranks or "1"))
    ):
        raise BadCommand("this command starts one part of a fleet; start both fleets, and give --stock-url and --url")


@dataclass
class Launched:
    """`private` takes what may hold a secret, and `logs` the logs' copies without any."""

    command: LaunchCommand
    private: Path
    logs: Path
    together: bool = False
    control: bool = False
    layers: int | None = None
    secrets: Secrets = field(init=False)

    def __post_init__(self) -> None:
        command, self._rank = self.command.without(*_LISTENING), rank_models.rank_name(self.command)
        _check_whole_server(command)
        if self._rank:
            command = rank_models.with_rank_settings(command, self._rank)
        elif self.layers:
            raise BadCommand("--layers is for the models rank:v3 and rank:v32")
        if self.together and not command.value(size := _CACHE_SIZE[command.engine]):
            raise BadCommand(f"--together needs {size} in the command, or the first server takes all the memory")
        if self.together and command.engine == "vllm":  # beside a fixed cache, only how much must be free at the start
            command = command.without("--gpu-memory-utilization").with_defaults({"--gpu-memory-utilization": "0.1"})
        _require_installed(command.engine)
        self._commands = {STOCK: command.as_stock(), ATOM: command.as_stock() if self.control else command.as_atom()}
        given = self.command.flags(self.private / "given.yaml")
        self.secrets = Secrets([Case.model_construct(model=command.model, args=given, env=command.environment)])

    def comparison(self) -> Comparison:
        servers = {side: self._describe(command) for side, command in self._commands.items()}
        comparison = Comparison(self.command.engine, servers, self.together, self.control)
        if self._rank:
            comparison.notes.append(f"The model has {self.layers or rank_models.LAYERS} layers.")
        if self._commands[STOCK].value("--load-format") == "dummy":
            comparison.notes.append("On dummy weights, log-probabilities show only that the results are finite.")
        return comparison

    def _describe(self, command: LaunchCommand) -> str:
        hide = self.secrets.hide
        variables = [f"{name}={shlex.quote(hide(value))}" for name, value in command.environment.items()]
        words = [command.model, *(word for option in command.options for word in option.words)]
        config = [f"# and from --config: {hide(json.dumps(command.config, default=str))}"] if command.config else []
        return " ".join([*variables, *_PROGRAM[command.engine], shlex.join(map(hide, words)), *config])

    @contextmanager
    def serving(self, sides: Sequence[str], comparison: Comparison, progress: Progress) -> Iterator[dict[str, Server]]:
        model, servers = self.command.model, {}
        if self._rank:
            folder, layers = self.private / f"rank-{self._rank}", self.layers or rank_models.LAYERS
            model = str(rank_models.write_rank_model(folder, self._rank, self.command.engine, layers))
        with ExitStack() as copies, ExitStack() as stops:  # the logs are copied until the servers have stopped
            for side in sides:
                command, log = self._commands[side], self.private / f"{side}.log"
                flags = command.flags(self.private / f"{side}.yaml")
                with uninterrupted():
                    servers[side] = start_server(command.engine, model, flags, command.environment, log)
                    stops.callback(servers[side].stop)
                    self.secrets.add(servers[side].client.admin_key)
                    copies.enter_context(self.secrets.copying_log(log, self.logs / log.name))
            for side in reversed(sides):  # atom first, as its refusal comes early
                self._wait(side, servers[side], comparison, progress)
            yield servers

    def _wait(self, side: str, server: Server, comparison: Comparison, progress: Progress) -> None:
        label, log = comparison.label(side), self.private / f"{side}.log"
        try:
            server.wait_until_ready(START_TIMEOUT_S, lambda text: progress(f"{label} {text}"), self.secrets.hide)
        except NeverCameUp as error:
            raise NeverCameUp(f"{label}: {error}".removesuffix(" (start_timeout_s)"), log) from None
        kernels = decision_in(read_log(log))
        if label == ATOM and not kernels:
            comparison.notes.append("The log does not show that atom ran: is INFO logged, and has the model MLA?")
        if label != ATOM and kernels:
            raise NeverCameUp("the stock server runs atom too; take out the setting that selects it", log)
        comparison.kernels = comparison.kernels or kernels


class Running:
    together = True

    def __init__(self, urls: dict[str, str], engine: str | None) -> None:
        if urls[STOCK] == urls[ATOM]:
            raise BadCommand("--stock-url must be another server than --url")
        self.secrets, self._urls = Secrets(), urls
        self.secrets.add(*(key.get() for key in _KEYS.values()))
        try:
            models = [served_model(VllmClient(urls[side], api_key=_KEYS[side].get())) for side in SIDES]
        except RequestFailed as error:
            raise BadCommand(self.secrets.hide(str(error))[:600]) from None
        owners = {engine} if engine else {str(model.get("owned_by")) for model in models}
        if len(owners) > 1 or not owners <= set(CLIENTS):
            raise BadCommand("the servers do not name one engine as theirs; give --engine vllm or --engine sglang")
        self._engine, self._models = owners.pop(), [str(model.get("root") or model["id"]) for model in models]
        _require_installed(self._engine)

    def comparison(self) -> Comparison:
        servers = {side: f"{self._urls[side]} {model}" for side, model in zip(SIDES, self._models, strict=True)}
        notes = ["Both servers were already running, so nothing here shows which backend each ran."]
        notes += ["The two servers name different models."] if len(set(self._models)) > 1 else []
        return Comparison(self._engine, self.secrets.hide_in_data(servers), alternated=True, notes=notes)

    @contextmanager
    def serving(self, sides: Sequence[str], comparison: Comparison, progress: Progress) -> Iterator[dict[str, Server]]:
        yield {side: Server(CLIENTS[self._engine](self._urls[side], api_key=_KEYS[side].get())) for side in sides}


def served_model(client: Client) -> dict[str, str | int | None]:
    try:
        return dict(json.loads(client.request("/v1/models", timeout_s=30))["data"][0])
    except (ValueError, LookupError, TypeError):
        raise RequestFailed(f"{client.url}/v1/models lists no model, so it is no vLLM or SGLang server") from None
