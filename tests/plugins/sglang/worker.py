"""SGLang's model runner on the CPU, in a process of its own, and batches for its attention layers."""

import dataclasses
import importlib
import itertools
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch

from atom_backend.serving import scratch
from atom_backend.tools.accuracy.servers import free_port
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
    with ProcessPoolExecutor(1, without_gpu.fresh) as process:
        process.submit(_load_sparse, [*_sparse_arguments(folder, name, changes), *arguments]).result()
        yield lambda function, *args: process.submit(_call, function, *args).result()


@contextmanager
def sparse_ranks(folder, name, *arguments, **changes):
    """The same on two tensor-parallel ranks at once. `run` gives a result for each."""
    arguments = [
        *_sparse_arguments(folder, name, changes),
        "--tp-size",
        "2",
        "--nccl-port",
        str(free_port()),
        *arguments,
    ]
    with ProcessPoolExecutor(1, without_gpu.fresh) as first, ProcessPoolExecutor(1, without_gpu.fresh) as second:

        def results(*futures):
            return [future.result() for future in futures]

        results(first.submit(_load_rank, arguments, 0), second.submit(_load_rank, arguments, 1))
        yield lambda *call: results(first.submit(_call, *call), second.submit(_call, *call))


def _sparse_arguments(folder, name, changes):
    sizes = {"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128, "num_attention_heads": 2}
    model = write_config(folder, name, **sizes | changes)
    write_tokenizer(folder)
    flags = "--device cpu --load-format dummy --context-length 4096 --max-total-tokens 16384 --max-running-requests 4"
    return ["--model-path", model, *flags.split(), *NO_GRAPHS, *ATOM]


def _load_rank(arguments, rank):
    from sglang.srt.model_executor import model_runner

    from atom_sglang import sharding

    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config  # pads heads for CPU kernels
    sharding.is_available = lambda: True
    sharding.sharding._ATTEND_LEAST = sharding.sharding.US  # so that even a small model gets the exchange's buffers
    _load_sparse(arguments, rank)
    sharding.group().pynccl_comm = None  # so that SGLang's collectives fall back on Gloo


def _load_sparse(arguments, rank=0):
    from sglang.srt.layers.rotary_embedding import rope_variant

    from atom_sglang import config

    describe = config.describe
    config.describe = lambda *launch: dataclasses.replace(describe(*launch), on_hopper=True)
    torch.cuda.get_device_capability, rope_variant.get_device = lambda device=None: (9, 0), lambda: "cpu"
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
