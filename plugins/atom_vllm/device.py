"""The device that this worker serves on."""

from typing import Any

import torch


def worker_device(vllm_config: Any) -> torch.device:
    """With its index, as a tensor reports it. A layer's weights may be elsewhere while the model is built."""
    device = torch.device(vllm_config.device_config.device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
