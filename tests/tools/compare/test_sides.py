"""What each side is started with."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from atom_backend.tools.compare.rank_models import write_rank_model
from atom_backend.tools.compare.sides import Launched
from atom_backend.tools.launch_command import read_command
from tests.tools.compare.test_command import needs_vllm


@needs_vllm
@pytest.mark.parametrize("control", [False, True])
def test_a_rank_shaped_model_gets_the_settings_that_the_command_lacks(tmp_path, control):
    command = read_command(["vllm serve rank:V3.2 --max_num_batched_tokens=99 --kv-cache-memory-bytes 1G --port 80"])
    servers = Launched(command, tmp_path, tmp_path, together=True, control=control).comparison().servers
    assert servers["stock"] == (
        "vllm serve rank:V3.2 --max_num_batched_tokens=99 --kv-cache-memory-bytes 1G "
        "--load-format dummy --kv-cache-dtype fp8_ds_mla --gpu-memory-utilization 0.1"
    )
    assert servers["atom"] == servers["stock"] + ("" if control else " --attention-backend atom")


def test_every_token_of_a_rank_shaped_model_has_a_text(tmp_path):
    """SGLang's client would not time a token without one."""
    folder = write_rank_model(tmp_path, "v3", "sglang", layers=5)
    config = AutoConfig.from_pretrained(folder)
    assert (config.num_hidden_layers, config.vocab_size) == (5, len(AutoTokenizer.from_pretrained(folder)))
