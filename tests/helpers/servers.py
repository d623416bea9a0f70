"""The accuracy command's models, servers and clients, as the tests that look inside a server use them."""

import os
from pathlib import Path

from atom_backend.tools.accuracy.kernel_checks import builds_in
from atom_backend.tools.accuracy.models import write_model
from atom_backend.tools.accuracy.models.files import write_tokenizer
from atom_backend.tools.accuracy.parity import mean_error, random_prompts
from atom_backend.tools.accuracy.processes import ProcessGroup, log_tail, read_log
from atom_backend.tools.accuracy.servers import start_server

__all__ = ["BaseServer", "Model", "random_prompts", "write_tokenizer"]

START_SECONDS = 600


class Model:
    def __init__(self, folder, name="v3"):
        self.folder, self.judge = write_model(name, folder), None

    def load_reference(self, device):
        from atom_backend.tools.accuracy.models.dense import Float32Judge

        self.judge = Float32Judge(self.folder, device)


class BaseServer:
    """An engine's subclass names its `engine`, calls `start`, and has `probe`."""

    launcher = ProcessGroup

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.caches, self.log_path = folder / "caches", folder / "server.log"

    def start(self, flags, environment, cold):
        """A cold server has empty kernel caches of its own."""
        path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        environment = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path, **environment}
        if cold:
            environment |= {"XDG_CACHE_HOME": str(self.caches), "TRITON_CACHE_DIR": str(self.caches / "triton")}
        server = start_server(self.engine, str(self.model.folder), flags, environment, self.log_path, self.launcher)
        self._server, self.client, self.url = server, server.client, server.client.url
        self.answer, self.stop = server.client.answer, server.stop

    def wait_until_ready(self):
        """Returns the seconds that the start took."""
        try:
            self._server.wait_until_ready(START_SECONDS)
        except RuntimeError as error:
            raise RuntimeError(f"{error}:\n{log_tail(self.log_path)}") from None
        return self._server.process.age_s

    def error(self, prompts, new_tokens, salt):
        return mean_error(self.client, self.model.judge, prompts, new_tokens, salt)

    def answer_three_ways(self, prompts):
        """All together, each alone, and together again from the cache."""
        together = self.answer(prompts, 16, "together")
        alone = [self.answer([prompt], 16, "alone")[0] for prompt in prompts]
        return together, alone, self.answer(prompts, 16, "alone")

    def our_builds(self):
        """What the log says that we built, and what of ours Triton has written to a cold server's cache."""
        return builds_in(read_log(self.log_path)) + sorted(str(path) for path in self.caches.rglob("atom_*.cubin"))
