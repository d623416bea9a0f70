"""The values of `--gpu`."""

from dataclasses import replace

import torch

from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.platforms import PLATFORMS

_CARDS = {
    "a100": "sm_80",
    "l40s": "sm_89",
    **dict.fromkeys(("h100", "h200", "h800", "h20", "gh200"), "sm_90"),
    "b200": "sm_100",
    **dict.fromkeys(("mi300x", "mi325x"), "gfx942"),
    **dict.fromkeys(("mi350x", "mi355x"), "gfx950"),
}


class UnknownGpu(ValueError):
    pass


def choose_gpu(gpu: str | None) -> Processor:
    """A card or a platform by its name, or else this machine's GPU."""
    if gpu is None:
        if not torch.cuda.is_available():
            raise UnknownGpu(f"there is no GPU here; name one with --gpu: {', '.join((*PLATFORMS, *_CARDS))}")
        return processor_of(torch.device("cuda"))
    name = gpu.lower()
    if (platform := _CARDS.get(name, name)) not in PLATFORMS:
        raise UnknownGpu(f"--gpu is {gpu!r}; supported values are {', '.join((*PLATFORMS, *_CARDS))}")
    return PLATFORMS[platform]


def named_gpu(gpu: str | None) -> Processor:
    """As `choose_gpu`, under the name that was given rather than that of the platform's typical card."""
    return replace(choose_gpu(gpu), name=gpu.upper()) if gpu and gpu.lower() in _CARDS else choose_gpu(gpu)
