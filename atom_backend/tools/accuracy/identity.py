"""Whether a server that is already up is the one that the case, the log and the other address take it for."""

import re
import secrets
import time
from pathlib import Path
from urllib.parse import urlsplit

from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.clients import Client
from atom_backend.tools.accuracy.parity import random_prompts
from atom_backend.tools.accuracy.processes import read_log

_STARTS = re.compile(r"non-default args: |server_args=(?:ServerArgs\(|\{)")
# Once for each start. vLLM's numbered API servers would each repeat it.
_READY = {
    "vllm": re.compile(r"(?mi)^(?!.*ApiServer_\d).*Application startup complete"),
    "sglang": re.compile("The server is fired up"),
}
_PORT = re.compile(r"(?:Starting vLLM .*server.* on|Uvicorn running on) \S+:(\d+)|server_args=.*?\bport'?[=:] ?(\d+)")
_LOG_PATIENCE_S = 15  # without its access log, vLLM writes a line every ten seconds


class WrongServer(ValueError):
    pass


def _short_name(model: str) -> str:
    """The same for a name on the Hub, its snapshot in the Hub's cache, and a folder named after it."""
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/", model)
    return (cached[1] if cached else model.rstrip("/").rpartition("/")[2]).lower()


def check_model(client: Client, case: Case) -> None:
    wanted, served = case.random_model or case.model, []
    for name in client.model_names():
        if _short_name(name) == _short_name(wanted):
            return
        served.append(name)
    remedy = f"serve the folder {wanted} that --models keeps" if case.random_model else "make that the case's model"
    raise WrongServer(f"{client.url} serves {served[0]}, and the case is for {case.model}; {remedy}")


def check_distinct(ours: Client, stock: Client, case: Case) -> None:
    """By behaviour, since names, ports and proxies can give one server any number of addresses."""
    prompts = random_prompts([min(max(case.parity.prompt_lengths), 700)], seed=4)
    request = prompts, min(case.parity.new_tokens, 16), secrets.token_hex(8)
    first = ours.answer(*request)
    before = stock.totals()
    second = stock.answer(*request)
    if (stock.totals() - before)["cached"]:
        sign = "had cached a prompt that was sent only to the other, so both are one server"
    elif first == second:  # other kernels would round otherwise
        sign = "gives the same log-probabilities to the last bit, so both are one server or run the same backend"
    else:
        return
    raise WrongServer(f"--stock-url must be another server than {ours.url}, without atom; it {sign}")


def latest_start(log: str, engine: str) -> str:
    """A log that was appended to also holds earlier starts."""
    starts = [match.start() for match in _STARTS.finditer(log)]
    ready = [match.end() for match in _READY[engine].finditer(log)]
    return log[max([0, *starts[-1:], *ready[-2:-1]]) :]


class LogWitness:
    """Create it before the requests. An old log, or another server's, says nothing of this one."""

    def __init__(self, client: Client, log_path: Path) -> None:
        self._client, self._log_path, self._size = client, log_path, log_path.stat().st_size

    def doubt(self) -> str | None:
        mark, address = secrets.token_hex(8), urlsplit(self._client.url)
        self._client.request(f"/v1/models?mark={mark}")  # for the access log, which may be off
        deadline = time.monotonic() + _LOG_PATIENCE_S
        while mark not in (log := latest_start(read_log(self._log_path), self._client.engine)):
            ports = {int("".join(groups)) for groups in _PORT.findall(log)}
            if ports and (address.port or {"http": 80, "https": 443}[address.scheme]) not in ports:
                doubt = f"is that of a server on port {min(ports)}, and shows no request to {self._client.url}"
            elif self._log_path.stat().st_size == self._size:
                doubt = f"did not grow while {self._client.url} worked; give the file that this server writes to"
            else:
                break
            if time.monotonic() > deadline:
                return f"the log {doubt}"
            time.sleep(0.2)
        return None
