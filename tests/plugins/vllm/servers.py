"""Real `vllm serve` processes, with the tests' probes."""

import json
import os
from pathlib import Path

from tests.helpers.servers import BaseServer


class Server(BaseServer):
    """Starts at once."""

    engine = "vllm"

    def __init__(self, model, folder, arguments, environment, cold):
        super().__init__(model, folder)
        flags = [
            *("--gpu-memory-utilization", "0.04", "--kv-cache-memory-bytes", "400000000"),
            *("--max-num-batched-tokens", "2048", "--worker-extension-cls", "tests.plugins.vllm.probes.Probes"),
            *arguments,
        ]
        environment = {
            "VLLM_SERVER_DEV_MODE": "1",  # opens /collective_rpc, for the probes
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            **environment,
        }
        if cold and "VLLM_CACHE_ROOT" not in os.environ:
            environment.setdefault("VLLM_CACHE_ROOT", str(Path.home() / ".cache" / "vllm"))  # holds nothing of ours
        self.start(flags, environment, cold)

    def probe(self, method, *args):
        result = self.client.post("/collective_rpc", {"method": method, "args": list(map(str, args))})["results"][0]
        return json.loads(result) if isinstance(result, str) else result
