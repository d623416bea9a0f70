"""A small random DeepSeek-V3, real `vllm serve` processes on loopback, and a client for them."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import requests
import torch

VOCABULARY = 1024
START_SECONDS = 600


class Model:
    """Real MLA sizes, and weights large enough that attention is peaked. Saved with one MTP layer."""

    def __init__(self, folder):
        from safetensors.torch import save_file
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, PreTrainedTokenizerFast

        self.folder, self._lock, self._reference = folder, threading.Lock(), None
        words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="2"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, bos_token="0", eos_token="1").save_pretrained(folder)

        torch.manual_seed(0)
        config = DeepseekV3Config(
            architectures=["DeepseekV3ForCausalLM"],
            vocab_size=VOCABULARY,
            hidden_size=1024,
            intermediate_size=1024,
            num_hidden_layers=3,
            first_k_dense_replace=3,
            num_attention_heads=16,
            num_key_value_heads=16,
            q_lora_rank=512,
            max_position_embeddings=8448,
            initializer_range=0.05,
            num_nextn_predict_layers=1,
            moe_layer_freq=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
        )
        weights = DeepseekV3ForCausalLM(config).state_dict()
        weights |= {  # the third layer becomes the MTP module
            "model.layers.2.enorm.weight": torch.ones(1024),
            "model.layers.2.hnorm.weight": torch.ones(1024),
            "model.layers.2.eh_proj.weight": torch.randn(1024, 2048) * 0.02,
            "model.layers.2.embed_tokens.weight": weights["model.embed_tokens.weight"],
            "model.layers.2.shared_head.norm.weight": torch.ones(1024),
            "model.layers.2.shared_head.head.weight": weights["lm_head.weight"],
        }
        save_file({name: weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
        config.num_hidden_layers, config.dtype = 2, torch.bfloat16
        config.save_pretrained(folder)

        # The same model as its own draft. vLLM would load only the MTP layer of a draft that calls itself V3.
        self.draft_folder = folder / "draft"
        self.draft_folder.mkdir()
        (self.draft_folder / "model.safetensors").symlink_to(folder / "model.safetensors")
        (self.draft_folder / "config.json").write_text(json.dumps(config.to_dict() | {"model_type": "deepseek_v2"}))

    def load_reference(self, device):
        from transformers import DeepseekV3ForCausalLM

        self._reference = DeepseekV3ForCausalLM.from_pretrained(self.folder, dtype=torch.float32).to(device).eval()

    def log_probabilities(self, prompt, answer):
        """Of the answer's tokens, by transformers in float32."""
        with self._lock, torch.no_grad():
            tokens = torch.tensor([prompt + answer[:-1]], device=self._reference.device)
            logits = self._reference(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0]
            return logits.log_softmax(-1).cpu()[range(len(answer)), answer]


def random_prompts(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


class Server:
    """Starts at once. A cold server has empty kernel caches of its own."""

    def __init__(self, model, folder, arguments, environment, cold):
        self.model, self.caches, self.log_path = model, folder / "caches", folder / "server.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.folder)),
            *("--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"),
            *("--gpu-memory-utilization", "0.04", "--kv-cache-memory-bytes", "400000000"),
            *("--max-num-batched-tokens", "2048", "--worker-extension-cls", "tests.vllm_plugin.probes.Probes"),
            *arguments,
        ]
        environment = {
            **os.environ,
            "VLLM_SERVER_DEV_MODE": "1",  # opens /collective_rpc, for the probes
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
            **environment,
        }
        if cold:
            environment.setdefault("VLLM_CACHE_ROOT", str(Path.home() / ".cache" / "vllm"))  # holds nothing of ours
            environment |= {"XDG_CACHE_HOME": str(self.caches), "TRITON_CACHE_DIR": str(self.caches / "triton")}
        self._started = time.monotonic()
        with self.log_path.open("w") as log:
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def stop(self):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
            self._process.wait()

    def wait_until_ready(self):
        """Returns the seconds that the start took."""
        while self._process.poll() is None and time.monotonic() - self._started < START_SECONDS:
            with suppress(requests.RequestException):
                if requests.get(f"{self.url}/health", timeout=5).ok:
                    return time.monotonic() - self._started
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start:\n{self.log_path.read_text()[-6000:]}")

    def _post(self, path, body):
        reply = requests.post(self.url + path, json=body, timeout=300)
        assert reply.ok, f"{reply.text}\n{self.log_path.read_text()[-6000:]}"
        return reply.json()

    def probe(self, method, *args):
        result = self._post("/collective_rpc", {"method": method, "args": list(map(str, args))})["results"][0]
        return json.loads(result) if isinstance(result, str) else result

    def answer(self, prompts, new_tokens, salt):
        """Sends all at once. Prompts share cached prefixes only under one salt. Gives (tokens, log-probabilities)."""

        def ask(prompt):
            body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
            body |= {"logprobs": 0, "return_token_ids": True, "cache_salt": salt}
            choice = self._post("/v1/completions", body)["choices"][0]
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(ask, prompts))

    def error(self, prompts, new_tokens, salt):
        """The mean gap between the log-probabilities of the generated tokens and the float32 model's."""
        gaps = [
            self.model.log_probabilities(prompt, tokens) - torch.tensor(served)
            for prompt, (tokens, served) in zip(prompts, self.answer(prompts, new_tokens, salt), strict=True)
        ]
        assert sum(map(len, gaps)) == len(prompts) * new_tokens
        return torch.cat(gaps).abs().mean().item()

    def counter(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=30).text
        return sum(map(float, re.findall(rf"^vllm:{name}_total\S* (\S+)$", text, re.MULTILINE)))

    def our_builds(self):
        """What the log says that we built, and what of ours Triton has written to a cold server's cache."""
        logged = re.findall(r"built kernel (.*)", self.log_path.read_text())
        return logged + sorted(str(path) for path in self.caches.rglob("atom_*.cubin"))
