"""What both engines' server tests use: a small random DeepSeek-V3, and a server process on loopback."""

import json
import os
import re
import socket
import subprocess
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


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="0", eos_token="1").save_pretrained(folder)


class Model:
    """Real MLA sizes, and weights large enough that attention is peaked. Saved with one MTP layer."""

    def __init__(self, folder, dtype=torch.bfloat16, heads=16, width=1024):
        from safetensors.torch import save_file
        from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

        self.folder, self._lock, self._reference = folder, threading.Lock(), None
        write_tokenizer(folder)

        torch.manual_seed(0)
        config = DeepseekV3Config(
            architectures=["DeepseekV3ForCausalLM"],
            vocab_size=VOCABULARY,
            hidden_size=width,
            intermediate_size=width,
            num_hidden_layers=3,
            first_k_dense_replace=3,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            q_lora_rank=width // 2,
            max_position_embeddings=8448,
            initializer_range=0.05 * (1024 / width) ** 0.5,
            num_nextn_predict_layers=1,
            moe_layer_freq=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
        )
        weights = DeepseekV3ForCausalLM(config).state_dict()
        weights |= {  # the third layer becomes the MTP module
            "model.layers.2.enorm.weight": torch.ones(width),
            "model.layers.2.hnorm.weight": torch.ones(width),
            "model.layers.2.eh_proj.weight": torch.randn(width, 2 * width) * 0.02,
            "model.layers.2.embed_tokens.weight": weights["model.embed_tokens.weight"],
            "model.layers.2.shared_head.norm.weight": torch.ones(width),
            "model.layers.2.shared_head.head.weight": weights["lm_head.weight"],
        }
        save_file({name: weight.to(dtype, copy=True) for name, weight in weights.items()}, folder / "model.safetensors")
        config.num_hidden_layers, config.dtype = 2, dtype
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


class BaseServer:
    """An engine's subclass calls `start`, and has `ask(prompt, new_tokens, salt)`."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.caches, self.log_path = folder / "caches", folder / "server.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, command, environment, cold):
        """A cold server has empty kernel caches of its own."""
        environment = {
            **os.environ,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
            **environment,
        }
        if cold:
            environment |= {"XDG_CACHE_HOME": str(self.caches), "TRITON_CACHE_DIR": str(self.caches / "triton")}
        self._started = time.monotonic()
        with self.log_path.open("w") as log:
            self._process = self.spawn(command, env=environment, stdout=log, stderr=log)

    spawn = subprocess.Popen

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

    def post(self, path, body, headers=None):
        reply = requests.post(self.url + path, json=body, headers=headers, timeout=300)
        assert reply.ok, f"{reply.text}\n{self.log_path.read_text()[-6000:]}"
        return reply.json()

    def answer(self, prompts, new_tokens, salt):
        """Sends all at once. Prompts share cached prefixes only under one salt. Gives (tokens, log-probabilities)."""
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda prompt: self.ask(prompt, new_tokens, salt), prompts))

    def error(self, prompts, new_tokens, salt):
        """The mean gap between the log-probabilities of the generated tokens and the float32 model's."""
        gaps = [
            self.model.log_probabilities(prompt, tokens) - torch.tensor(served)
            for prompt, (tokens, served) in zip(prompts, self.answer(prompts, new_tokens, salt), strict=True)
        ]
        assert sum(map(len, gaps)) == len(prompts) * new_tokens
        return torch.cat(gaps).abs().mean().item()

    def our_builds(self):
        """What the log says that we built, and what of ours Triton has written to a cold server's cache."""
        logged = re.findall(r"built kernel (.*)", self.log_path.read_text())
        return logged + sorted(str(path) for path in self.caches.rglob("atom_*.cubin"))
