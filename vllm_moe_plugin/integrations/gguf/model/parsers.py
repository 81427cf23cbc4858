"""Which of vLLM's parsers read each family's tool calls and reasoning. It needs no extra.

vLLM infers neither from a model. One architecture may serve models with different formats, so the chat
template decides among them.
"""

import re
from typing import NamedTuple


class Parsers(NamedTuple):
    """The parsers of tool calls and reasoning for some models, and how to recognise those."""

    models: str  # as the manual names them
    model_types: tuple[str, ...]  # of the header's config, or of the original's
    in_template: tuple[str, ...]  # patterns that the chat template must all have
    tool_calls: str
    reasoning: str = ""

    def flags(self) -> list[str]:
        """Return the flags for `vllm serve`."""
        flags = ["--enable-auto-tool-choice", "--tool-call-parser", self.tool_calls]
        return [*flags, "--reasoning-parser", self.reasoning] if self.reasoning else flags


QWEN3 = ("qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text")
LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite")  # all deepseek2 in a header
# The end of the prompt opens the reasoning, or can turn it off. vLLM's parser for Qwen takes all of a reply
# for reasoning until `</think>`, so it would leave a model that never thinks with no answer.
QWEN_THINKS = r"(?s)add_generation_prompt.*<think>"
DEEPSEEK_CALLS = "tool\u2581calls\u2581begin"
KIMI_CALLS = "tool_calls_section_begin"

# The first row that fits a model is its own.
PARSERS = (
    Parsers("Qwen3.5 and 3.6", QWEN3, ("<function=", QWEN_THINKS), "qwen3_coder", "qwen3"),
    Parsers("Qwen3-Coder", QWEN3, ("<function=",), "qwen3_coder"),
    Parsers("Qwen3 and Qwen3-Next that think", QWEN3, ("<tool_call>", QWEN_THINKS), "hermes", "qwen3"),
    Parsers("Qwen3 and Qwen3-Next Instruct", QWEN3, ("<tool_call>",), "hermes"),
    Parsers("Gemma 4", ("gemma4", "gemma4_text"), (), "gemma4", "gemma4"),
    Parsers("MiniMax M2", ("minimax_m2",), (), "minimax_m2", "minimax_m2"),
    Parsers("GLM-4.5 and 4.6", ("glm4_moe",), (), "glm45", "glm45"),
    Parsers("GLM-4.7-Flash", LATENT, ("<arg_key>",), "glm47", "glm45"),
    Parsers("DeepSeek V4", ("deepseek_v4",), (), "deepseek_v4", "deepseek_v4"),
    Parsers("DeepSeek R1", LATENT, (DEEPSEEK_CALLS, "```json", "</think>"), "deepseek_v3", "deepseek_r1"),
    Parsers("DeepSeek V3", LATENT, (DEEPSEEK_CALLS, "```json"), "deepseek_v3"),
    Parsers("DeepSeek V3.1", LATENT, (DEEPSEEK_CALLS,), "deepseek_v31", "deepseek_v3"),
    Parsers("Kimi K2 Thinking", LATENT, (KIMI_CALLS, "<think>"), "kimi_k2", "kimi_k2"),
    Parsers("Kimi K2 Instruct", LATENT, (KIMI_CALLS,), "kimi_k2"),
    Parsers("Mistral Large 3, Mixtral 8x22B", (*LATENT, "mixtral"), (r"\[TOOL_CALLS\]",), "mistral"),
    Parsers("gpt-oss", ("gpt_oss",), (), "openai", "openai_gptoss"),
    Parsers("Granite 3", ("granitemoe",), (), "granite"),
    Parsers(
        "Qwen1.5-MoE, OLMoE and Mixtral, if tuned to write `<tool_call>`",
        ("qwen2_moe", "olmoe", "mixtral"),
        ("<tool_call>",),
        "hermes",
    ),
)


def parsers_for(model_type: str, chat_template: str) -> Parsers | None:
    """Return a model's parsers, or None if it knows no tools.

    For a GGUF file, pass `config_of(file)["model_type"]` and `file.chat_template`.
    """
    for row in PARSERS:
        if model_type in row.model_types and all(re.search(each, chat_template) for each in row.in_template):
            return row
    return None
