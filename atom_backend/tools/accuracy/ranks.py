"""Starts a server's ranks: on a GPU each where there are enough, and otherwise all on the first."""

import functools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from atom_backend.tools.accuracy.flags import read_flags, values_of
from atom_backend.tools.accuracy.servers import LOOPBACK, RENDEZVOUS, can_meet_in_a_file, free_port

# NCCL refuses two ranks on one GPU unless it takes them for two hosts, which it then joins over sockets.
_AS_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",  # for vLLM's ShardQ, which sees that they share a machine
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}


class Node(NamedTuple):
    """One of a server's commands."""

    flags: Sequence[str]
    environment: Mapping[str, str]


def gpu_count(environment: Mapping[str, str]) -> int:
    """How many a server with these further variables would see."""
    return _count_gpus(frozenset(each for each in environment.items() if each[0].endswith("_VISIBLE_DEVICES")))


@functools.cache
def _count_gpus(visible: frozenset[tuple[str, str]]) -> int:
    command = sys.executable, "-c", "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output(command, env=os.environ | dict(visible)).split()[-1])


@contextmanager
def nodes_for(engine: str, ranks: int, whole: Node, private: Path) -> Iterator[list[Node]]:
    """To share a GPU, each rank is a node of its own. Leave the block only after they have stopped."""
    if ranks == 1 or gpu_count(whole.environment) >= ranks:
        yield [whole]
        return
    settings, environment = read_flags(whole.flags), {**_AS_HOSTS, **whole.environment}
    with ExitStack() as stack:
        port = free_port()
        if engine == "sglang":
            meeting = ["--dist-init-addr", f"{LOOPBACK}:{port}"]
            if can_meet_in_a_file(settings):
                environment[RENDEZVOUS] = f"file://{private / f'rendezvous-{port}'}"
        else:
            if values_of(settings, "--data-parallel-size")[-1:] in ([], ["1"]) and "-dp" not in whole.flags:
                port = stack.enter_context(loopback_store())  # replicas would open further stores of their own
                environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            meeting = ["--master-addr", LOOPBACK, "--master-port", str(port)]
        flags = [*whole.flags, *meeting, "--disable-custom-all-reduce", "--nnodes", str(ranks)]
        yield [
            Node(
                [*flags, "--node-rank", str(rank), *(["--headless"] if rank and engine == "vllm" else [])],
                environment | {"NCCL_HOSTID": f"rank{rank}"},
            )
            for rank in range(ranks)
        ]


@contextmanager
def loopback_store() -> Iterator[int]:
    """Gives the port of a rendezvous store. The one that rank 0 would open listens on every interface."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield store.port
