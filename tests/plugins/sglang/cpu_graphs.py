"""SGLang's graph runners on the CPU. A replay runs the captured function again, on the runner's own fixed buffers."""

import contextlib
import types
from unittest import mock

import torch
from sglang.srt.model_executor import forward_context
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import decode_cuda_graph_runner, prefill_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.breakable_cuda_graph_backend import BreakableCudaGraphBackend
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.speculative import eagle_worker_v2


def install():
    torch.cpu.is_current_stream_capturing = lambda: False
    for runners in decode_cuda_graph_runner, prefill_cuda_graph_runner:
        runners.graph_capture = lambda stream: contextlib.nullcontext(types.SimpleNamespace(stream=None))
        runners.get_or_create_global_graph_capture_stream = lambda: None
    FullCudaGraphBackend.capture_session = lambda backend, stream: contextlib.nullcontext()
    BreakableCudaGraphBackend.capture_session = lambda backend, stream: backend.replay_session()
    FullCudaGraphBackend.capture_one = BreakableCudaGraphBackend.capture_one = _capture
    FullCudaGraphBackend.replay = lambda backend, shape, batch, **_: backend._graphs[shape]()
    BreakableCudaGraphBackend.replay = _replay_layers
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    _after(ModelRunner, "init_cuda_graphs", _capture_target)
    capture_drafts = eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs

    def capture_drafts_as_on_a_gpu(worker):
        with (
            mock.patch.object(eagle_worker_v2, "_is_musa", True),
            mock.patch.object(worker.target_worker, "device", "cuda"),
        ):
            capture_drafts(worker)

    eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs = capture_drafts_as_on_a_gpu


def _after(owner, name, then):
    method = getattr(owner, name)
    setattr(owner, name, lambda self, *args, **kwargs: (method(self, *args, **kwargs), then(self))[0])


def _capture_target(runner):
    if runner.is_draft_worker:
        return
    graphs = decode_cuda_graph_runner.get_exec().graph.cuda_graph_config
    if graphs.decode.backend != "disabled":
        runner.decode_cuda_graph_runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(runner)
    if graphs.prefill.backend != "disabled":
        layers = runner.get_cuda_graph_layers(runner.model.model)
        (
            runner.attention_layers,
            runner.moe_layers,
            runner.moe_fusions,
            runner.dsa_indexers,
            runner.mha_companion_layers,
        ) = layers
        runner.prefill_cuda_graph_runner = prefill_cuda_graph_runner.PrefillCudaGraphRunner(runner)


def _capture(backend, shape, function, **_):
    context = forward_context.get_forward_context() if forward_context.has_forward_context() else None

    def replay():
        with forward_context.forward_context(context) if context else contextlib.nullcontext():
            return function()

    replay()
    backend._graphs[shape] = replay


def _replay_layers(backend, shape, batch, **_):
    """In a prefill graph attention runs eagerly, on the live batch, whose tokens are padded to the graph's."""
    layers = backend._cuda_graph_runner.layer_model
    return type(layers).forward(layers, batch.input_ids, batch.positions, batch)
