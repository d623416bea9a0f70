"""The device that this worker serves on."""

import functools
import logging
from typing import Any

import torch

from atom_backend._runtime.devices import processor_of

logger = logging.getLogger("atom_backend")

_MEASURED_GPUS = ("H100", "H200")


def worker_device(vllm_config: Any) -> torch.device:
    """With its index, as a tensor reports it. A layer's weights may be elsewhere while the model is built."""
    device = torch.device(vllm_config.device_config.device)
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device


@functools.cache
def announce(device: torch.device) -> None:
    name = processor_of(device).name
    logger.info("atom serves the MLA layers on %s", name)
    if not any(gpu in name for gpu in _MEASURED_GPUS):
        logger.warning("atom is unmeasured on %s, and may be slower there than vLLM's own backends", name)
