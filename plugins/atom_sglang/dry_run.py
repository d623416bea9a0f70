"""A launch of SGLang without weights or a GPU, for `explain` and `warmup`. SGLang is imported after the stand-ins."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from atom_backend.serving.dry_run import DryRun, Findings, ServedModel, read_job
from atom_backend.serving.models import pools_picked
from atom_sglang import stand_ins
from atom_sglang.support import SUPPORT


def dry_run() -> DryRun:
    from sglang.srt.plugins import load_plugins

    from atom_sglang.contract import SGLANG

    load_plugins()
    return DryRun(SGLANG, SUPPORT, _configure, _examine)


def _configure(model: str, flags: Sequence[str]) -> Any:
    import huggingface_hub
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args(["--model-path", model, *flags])
    # SGLang fetches a DSpark draft whole as it resolves its arguments.
    no_weights = functools.partial(
        huggingface_hub.snapshot_download, ignore_patterns=["*.safetensors", "*.bin", "*.pt"]
    )
    with mock.patch.object(huggingface_hub, "snapshot_download", no_weights):
        server_args.resolve_once()
    return server_args


def _examine(server_args: Any, findings: Findings) -> None:
    from sglang.srt.arg_groups.model_override_base import resolved_view

    from atom_sglang import config

    args, target, draft = resolved_view(server_args), config.target_model(server_args), None
    _examine_model(server_args, target, findings)
    if config.has_draft_model(args):
        draft = config.draft_model(server_args)
        _examine_model(server_args, draft, findings)
    flags = config.describe(server_args, target).flags
    used = {
        _draft_feature(args.speculative_algorithm, target, draft): args.speculative_algorithm,
        "tensor": args.tp_size > 1,
        "dp": _attention_groups(flags) > 1,
        "lora": args.enable_lora or args.lora_paths,
        "pipeline": args.pp_size > 1,
        "overlap": args.enable_two_batch_overlap,
        "Disaggregation": args.disaggregation_mode != "null",
        "HiCache": args.enable_hierarchical_cache,
        "--enable-torch-compile": args.enable_torch_compile,
        "The engine's decode beside atom's prefill": any(not each.serving.our_decode for each in findings.models),
    }
    findings.features.extend(feature for feature, is_used in used.items() if is_used)


def _examine_model(server_args: Any, model: Any, findings: Findings) -> None:
    """Asks what `startup.py` and `sparse.py` do of a loaded model, with its layers' sizes from its config."""
    from atom_sglang import config

    serving, text = config.describe(server_args, model), model.hf_text_config
    if not (serving.our_prefill or serving.our_decode):
        whose = f"the draft, {serving.model}" if serving.is_draft else "the target model"
        findings.left_to_engine.append(f"the attention of {whose}")
        return
    SUPPORT.check(serving)
    ranks = serving.flags["--tp-size"] // _attention_groups(serving.flags) // serving.flags["--attn-cp-size"]
    decode_heads = text.num_attention_heads // ranks * serving.flags["--dcp-size"]
    if serving.flags["--enable-cp-decode-attn-tp"]:
        decode_heads //= serving.flags["--attn-cp-size"]
    picks = pools_picked(text) if serving.sparse_attention else 0
    findings.models.append(ServedModel(findings.asked[-1], text.num_attention_heads, ranks, picks, decode_heads))
    if getattr(text, "linear_attn_config", None):
        findings.left_to_engine.append("the linear-attention layers")


def _attention_groups(flags: Any) -> int:
    """Of DP attention, under either spelling. Each group holds all the heads."""
    return int(max(flags.get("--attn-dp-size") or 1, flags["--dp-size"] if flags.get("--enable-dp-attention") else 1))


def _draft_feature(algorithm: str | None, target: Any, draft: Any) -> str:
    if draft and algorithm in ("EAGLE", "NEXTN"):
        if draft.model_path == target.model_path:
            return "mtp"
        if draft.hf_text_config.model_type == target.hf_text_config.model_type:
            return "mtp" if draft.hf_config.architectures[0].endswith("NextN") else "draft"
    return "dspark" if algorithm in ("DFLASH", "DSPARK") else f"{algorithm} drafts"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = read_job(folder)
    stand_ins.allow_imports()
    with stand_ins.as_if_on(job.processor):
        dry_run().answer(folder, job)
