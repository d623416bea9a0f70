"""SGLang's model runner on the CPU, in a process of its own, and batches for its attention layers."""

import dataclasses
import importlib
import itertools
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

from atom_backend.serving import scratch
from atom_backend.tools.accuracy.servers import RENDEZVOUS
from tests.helpers.servers import write_tokenizer
from tests.helpers.sparse_models import write_config
from tests.plugins.sglang import without_gpu
from tests.plugins.sglang.servers import ATOM, NO_GRAPHS, SMALL_ON_CPU

# Without atom, trtllm would give the cache another layout.
KERNEL_FLAGS = {
    "v32": ["--dsa-prefill-backend", "flashmla_sparse_q8", "--dsa-decode-backend", "trtllm"],
    "v4": ["--dsv4-attn-backend", "trtllm", "--dsv4-prefill-backend", "flashmla_sparse_q8"],
}

_runner = None


@contextmanager
def worker(model, *arguments):
    """Yields `run(function, ...)`, which calls `function(runner, ...)` there. SGLang's state is global."""
    with ProcessPoolExecutor(1, without_gpu.fresh) as process:
        process.submit(_load, ["--model-path", str(model), *SMALL_ON_CPU, *NO_GRAPHS, *ATOM, *arguments]).result()
        yield lambda function, *args: process.submit(_call, function, *args).result()


@contextmanager
def sparse_worker(folder, name, *arguments, **changes):
    """The same for a small sparse model with dummy weights, as on a Hopper GPU."""
    with sparse_workers(folder, name, *arguments, ranks=1, **changes) as run:
        yield lambda function, *args: run(function, *args)[0]


@contextmanager
def sparse_workers(folder, name, *arguments, ranks, load=None, **changes):
    """Here `run` calls the function on all ranks at once, and lists their results."""
    sizes = {"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128, "num_attention_heads": 2}
    model = write_config(folder, name, **sizes | changes)
    write_tokenizer(folder)
    flags = "--device cpu --load-format dummy --context-length 4096 --max-total-tokens 16384 --max-running-requests 4"
    arguments = ["--model-path", model, *flags.split(), *NO_GRAPHS, *ATOM, *arguments]
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, without_gpu.fresh)) for _ in range(ranks)]
        meeting = {RENDEZVOUS: f"file://{folder}/rendezvous"}
        load = load or _load_sparse
        _results([process.submit(load, arguments, rank, meeting) for rank, process in enumerate(processes)])
        yield lambda function, *args: _results([process.submit(_call, function, *args) for process in processes])


@contextmanager
def sharding_ranks(folder, name, *arguments, **changes):
    """Two tensor-parallel ranks, which may shard as those on GPUs do."""
    with sparse_workers(folder, name, "--tp-size", "2", *arguments, ranks=2, load=_load_sharding, **changes) as run:
        yield run


def _load_sharding(arguments, rank, environment):
    from atom_sglang import sharding

    sharding.is_available = lambda: True
    sharding.sharding._ATTEND_LEAST = sharding.sharding.US  # so that even a small model gets the exchange's buffers
    _load_sparse(arguments, rank, environment)
    sharding.group().pynccl_comm = None  # so that SGLang's collectives fall back on Gloo


def _results(futures):
    return [future.result() for future in futures]


def load_on_ada(arguments, rank, environment):
    _load_sparse(arguments, rank, environment, sm=89)


def _load_sparse(arguments, rank, environment, sm=90):
    from sglang.srt.layers.rotary_embedding import rope_variant
    from sglang.srt.model_executor import model_runner

    from atom_sglang import config

    os.environ.update(environment)
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda model, *_: model  # which pads heads for CPU kernels
    describe, gpu = config.describe, {"on_hopper": sm == 90, "older_sm": sm if sm < 90 else None}
    config.describe = lambda *launch: dataclasses.replace(describe(*launch), **gpu)
    torch.cuda.get_device_capability, rope_variant.get_device = lambda device=None: divmod(sm, 10), lambda: "cpu"
    _load(arguments, rank)


def _load(arguments, rank=0):
    global _runner
    importlib.import_module("tests.plugins.sglang.cpu_engine")
    from sglang.benchmark import one_batch
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, prepare_server_args

    load_plugins()
    server_args = prepare_server_args(arguments)
    server_args.resolve_once()
    one_batch.publish(server_args, role="scheduler", ranks=one_batch.SpawnRanks(world_rank=rank, gpu_id=0))
    one_batch._init_process_global_configs()
    _note_scratch_at_sizing()
    _runner = one_batch.load_model(server_args, PortArgs.init_new(server_args), 0, rank)[0].torch_runner


def _note_scratch_at_sizing():
    from sglang.srt.model_executor.model_runner import ModelRunner

    allocate = ModelRunner.alloc_memory_pool

    def note_then_allocate(runner, *args, **kwargs):
        runner.scratch_at_sizing = dict(scratch._buffers)
        allocate(runner, *args, **kwargs)

    ModelRunner.alloc_memory_pool = note_then_allocate


def scratch_is_as_at_sizing(runner):
    """Whether there was a buffer when SGLang sized its cache, and it is still the one in use."""
    (buffer,) = runner.scratch_at_sizing.values()
    return buffer is scratch.workspace(buffer.device)


def _call(function, *args):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    torch.manual_seed(0)
    with torch.no_grad(), forward_context(ForwardContext(attn_backend=_runner.attn_backend)):
        return function(_runner, *args)


def mla_layer(runner):
    return runner.model.model.layers[0].self_attn


def new_batch(runner, mode, cached, new, **fields):
    """Requests in scattered pages and table rows, with `cached` random tokens each. All other slots hold NaN."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    cache, table, size = (
        runner.token_to_kv_pool.get_key_buffer(0),
        runner.req_to_token_pool.req_to_token,
        runner.page_size,
    )
    cache.copy_(torch.full(cache.shape, torch.nan))
    free_pages = iter(1 + torch.randperm(len(cache) // size - 1))
    rows, written = 1 + torch.randperm(len(table) - 1)[: len(new)], []
    for row, old, added in zip(rows, cached, new, strict=True):
        pages = itertools.islice(free_pages, -(-(old + added) // size))
        slots = torch.cat([page * size + torch.arange(size) for page in pages])[: old + added]
        table[row, : old + added] = slots
        cache[slots[:old]] = torch.randn(old, 1, cache.shape[2]).to(cache.dtype)
        written.append(slots[old:])
    lengths = torch.tensor(cached) + torch.tensor(new)
    defaults = {
        "forward_mode": ForwardMode[mode],
        "batch_size": len(new),
        "input_ids": torch.zeros(sum(new), dtype=torch.int64),
        "req_pool_indices": rows,
        "seq_lens": lengths,
        "seq_lens_sum": int(lengths.sum()),
        "out_cache_loc": torch.cat(written),
        "extend_seq_lens": torch.tensor(new, dtype=torch.int32),
        "extend_seq_lens_cpu": new,
        "extend_prefix_lens_cpu": cached,
    }
    return ForwardBatch(**defaults | fields)
