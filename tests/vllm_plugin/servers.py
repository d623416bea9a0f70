"""Real `vllm serve` processes, and a client for them."""

import json
import os
import re
import sys
from pathlib import Path

import requests

from tests.servers import BaseServer


class Server(BaseServer):
    """Starts at once."""

    def __init__(self, model, folder, arguments, environment, cold):
        super().__init__(model, folder)
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.folder)),
            *("--host", "127.0.0.1", "--port", str(self.port), "--disable-uvicorn-access-log"),
            *("--gpu-memory-utilization", "0.04", "--kv-cache-memory-bytes", "400000000"),
            *("--max-num-batched-tokens", "2048", "--worker-extension-cls", "tests.vllm_plugin.probes.Probes"),
            *arguments,
        ]
        environment = {
            "VLLM_SERVER_DEV_MODE": "1",  # opens /collective_rpc, for the probes
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            **environment,
        }
        if cold and "VLLM_CACHE_ROOT" not in os.environ:
            environment.setdefault("VLLM_CACHE_ROOT", str(Path.home() / ".cache" / "vllm"))  # holds nothing of ours
        self.start(command, environment, cold)

    def probe(self, method, *args):
        result = self.post("/collective_rpc", {"method": method, "args": list(map(str, args))})["results"][0]
        return json.loads(result) if isinstance(result, str) else result

    def ask(self, prompt, new_tokens, salt):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "cache_salt": salt}
        choice = self.post("/v1/completions", body)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def counter(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=30).text
        return sum(map(float, re.findall(rf"^vllm:{name}_total\S* (\S+)$", text, re.MULTILINE)))
