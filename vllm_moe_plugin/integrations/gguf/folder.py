"""The config and tokenizer that vLLM wants beside a file, made from its header."""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

from ...ops.files import cache_folder
from .families import config_of
from .file import GgufFile

# llama.cpp's names for ways to split text, which transformers would take for GPT-2's.
LIKE = {"glm4": "llama3", "chatglm-bpe": "llama3"}
AS_GPT2, WITH_LONE_DIGITS = ("gpt-2", "olmo"), ("refact", "starcoder")


def folder_for(file: GgufFile, with_tokenizer: bool) -> Path:
    """Always the same folder for one file, because its name is part of the key of vLLM's compile cache."""
    config, stat = json.dumps(config_of(file), indent=1), file.path.stat()
    key = hashlib.sha256(
        repr((config, with_tokenizer, file.path, stat.st_size, stat.st_mtime_ns)).encode()
    ).hexdigest()
    if not (folder := cache_folder() / "gguf" / key[:16]).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            (draft / "config.json").write_text(config)
            if with_tokenizer and file.has_vocabulary:
                _save_tokenizer(file, draft)
            with contextlib.suppress(OSError):  # another process was first
                draft.rename(folder)
    return folder


def _save_tokenizer(file: GgufFile, folder: Path) -> None:
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    way_out = "pass the original model's name or folder as --tokenizer"
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as known
    except ImportError as error:
        raise ValueError(f"this transformers cannot read the tokenizer in {file.path}; {way_out}") from error
    architecture, vocabulary, options = known.get_gguf_tokenizer(str(file.path))
    split = vocabulary["pre_tokenizer_type"] = LIKE.get(
        file.get("tokenizer.ggml.pre"), file.get("tokenizer.ggml.pre")
    )
    if file.get("tokenizer.ggml.model") == "gpt2" and split not in (
        *known.GGUF_PRE_TOKENIZER_SPLITS,
        *AS_GPT2,
        *WITH_LONE_DIGITS,
    ):
        raise ValueError(
            f"{file.path} splits text as {split!r}, which transformers cannot rebuild; {way_out}"
        )
    tokenizer, _ = known.convert_gguf_tokenizer(architecture, vocabulary)
    if split in WITH_LONE_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)
