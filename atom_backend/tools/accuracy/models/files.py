"""The files of a model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VOCABULARY = 1024


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_tokenizer(folder: Path) -> None:
    """Each token's text is its number."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="0", eos_token="1")
    tokenizer.chat_template = "{{ messages | map(attribute='content') | join(' ') }}"
    tokenizer.save_pretrained(folder)


def write_variant(folder: Path, name: str, changes: Mapping[str, Any]) -> None:
    """A subfolder with the same weights and tokenizer under another config."""
    write_config(folder / name, json.loads((folder / "config.json").read_text()) | dict(changes))
    for file in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name / file).unlink(missing_ok=True)
        (folder / name / file).symlink_to(Path("..", file))
