"""Every key that llama.cpp's converter can write for a family is used, harmless or knowingly refused."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import llama_cpp
from tests.gguf import deepseek_v4
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model import generation, keys, tokenizer
from vllm_moe_plugin.integrations.gguf.model.families import FAMILIES, config_of

# For each architecture: one of its models, and the converter's classes that write it.
WRITERS = {
    "llama": ("mixtral", "llama.LlamaModel"),
    "granitemoe": ("granite", "granite.GraniteMoeModel"),
    "olmoe": ("olmoe", "olmo.OlmoeModel"),
    "qwen2moe": ("qwen1.5", "qwen.Qwen2MoeModel"),
    "qwen3moe": ("qwen3", "qwen.Qwen3MoeModel"),
    "qwen3next": ("qwen3-next", "qwen.Qwen3NextModel"),
    "qwen35moe": ("qwen3.5", "qwen.Qwen3_5MoeTextModel"),
    "glm4moe": ("glm-4.5", "glm.Glm4MoeModel"),
    "deepseek2": (
        "deepseek-v3",
        "deepseek.DeepseekV2Model",
        "glm.Glm4MoeLiteModel",
        "mistral.MistralMoeModel",
    ),
    "deepseek4": ("deepseek-v4", "deepseek.DeepseekV4Model"),
    "gpt-oss": ("gpt-oss", "gpt_oss.GptOssModel"),
    "gemma4": ("gemma-4", "gemma.Gemma4Model"),
    "minimax-m2": ("minimax-m2", "minimax.MiniMaxM2Model"),
}
# Those classes write these only for other models, and a file that has one must be refused.
OF_OTHER_MODELS = (
    "{arch}.attention.rope_pattern",  # layers with no rotation
    "{arch}.rope.dimension_sections",  # positions in an image, outside Qwen3.5
    "{arch}.deepstack_mapping",  # Granite Vision
    "{arch}.attention.sliding_window",  # DeepSeek-OCR
    *("{arch}.target_", "{arch}.norm_before_"),  # EAGLE-3
    "tokenizer.ggml.dna_auto_tags",
    "prism.hadamard.",
)
GEMMA_NEVER_HAS = "{arch}.rope.scaling."  # the converter asserts that its rotation is proportional
DESCRIPTIONS = (
    *("name", "author", "version", "organization", "finetune", "basename", "description", "quantized_by"),
    *("size_label", "license", "url", "doi", "uuid", "repo_url", "source", "base_model", "dataset", "tags"),
    *("languages", "type", "file_type", "quantization_version"),
    "tensor_extra",  # which NVFP4 tensors need activations wider than 4 bits; ours always are
)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.fixture(scope="module")
def written():
    classes = [each for _, *classes in WRITERS.values() for each in classes]
    script = Path(__file__).with_name("converter_keys.py")
    return json.loads(subprocess.check_output([sys.executable, script, llama_cpp.source(""), *classes]))


def keys_asked_of(file):
    """With YaRN turned on, since its keys are read only then."""
    scaled = opened(file.path)
    scaled.values |= {f"{file.architecture}.{key}": value for key, value in YARN.items()}
    reader = keys.Keys(scaled, {})
    FAMILIES[file.architecture].config(reader)
    return reader.asked


def is_used_or_harmless(key, asked):
    group, _, name = key.partition(".")
    if group == "{arch}":
        return name in asked or name in keys.HARMLESS or name in keys.NEUTRAL
    if key.startswith(tokenizer.PREFIX):
        name = key.removeprefix(tokenizer.PREFIX)
        return name.endswith("_token_id") or name in tokenizer.READ_KEYS + tokenizer.HARMLESS_KEYS
    if key.startswith(generation.SAMPLING_PREFIX):  # one that vLLM has no default for is named in the log
        return True
    if group == "general":
        return name == "architecture" or name.partition(".")[0] in DESCRIPTIONS
    return key.startswith("tokenizer.chat_template")


def is_known_to_be_refused(key, architecture):
    changes_the_text = key.removeprefix(tokenizer.PREFIX) in tokenizer.UNSUPPORTED_KEYS
    not_gemmas = architecture == "gemma4" and key.startswith(GEMMA_NEVER_HAS)
    return changes_the_text or not_gemmas or key.startswith(OF_OTHER_MODELS)


def test_every_architecture_is_listed():
    assert WRITERS.keys() == FAMILIES.keys()


@pytest.mark.xdist_group("converter")
@pytest.mark.parametrize("architecture", WRITERS)
def test_no_key_is_a_surprise(architecture, written, original, path):
    model, *classes = WRITERS[architecture]
    saved = deepseek_v4.save_original(path.parent / "original") if model == "deepseek-v4" else original(model)
    file = opened(saved.converted(path))
    possible = {key for each in classes for key in written[each]}
    # The list is made by reading the converter's source, so see that it has all that a real run wrote.
    present = {key.replace(f"{architecture}.", "{arch}.") for key in file.values}
    assert present - possible <= {"general.architecture"}

    asked = keys_asked_of(file)
    others = {key for key in possible if not is_used_or_harmless(key, asked)}
    assert not {key for key in others if not is_known_to_be_refused(key, architecture)}
    for key in others:
        with_it = opened(path)
        with_it.values[key.replace("{arch}", architecture)] = 3
        with pytest.raises(ValueError, match=key.removeprefix("{arch}")):
            config_of(with_it)
            tokenizer.tokenizer_files(with_it, tokenizer.tokens_of(with_it))
