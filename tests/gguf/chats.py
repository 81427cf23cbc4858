"""A reply with a tool call in each model's own format, and a model that is scripted to give it."""

import re
from typing import NamedTuple

import torch

from tests.gguf import deepseek_v4, vocabularies
from tests.gguf.originals import save_original
from tests.gguf.vocabularies import Vocabulary

CONTEXT = 8192  # a prompt has about a token for each byte
THOUGHT = "Let me look."
QUESTION = [dict(role="user", content="Will it rain?")]
PARAMETERS = dict(type="object", properties=dict(days=dict(type="integer")), required=["days"])
TOOLS = [dict(type="function", function=dict(name="forecast", description="Weather", parameters=PARAMETERS))]
CALL = ("forecast", {"days": 3})
ARGUMENTS = '{"days": 3}'
THINK = ("<think>", "</think>")
BAR = "\uff5c"


class Chat(NamedTuple):
    model: str  # in ORIGINALS
    vocabulary: Vocabulary
    reply: str  # less the EOS token
    parsers: str  # the row of the manual's table that must be found for it
    options: dict = {}  # noqa: RUF012  (for the chat template)

    @property
    def reasoning(self):
        return THOUGHT if THOUGHT in self.reply else ""


def deepseeks(name):
    return f"<{BAR}{name.replace(' ', vocabularies.SPACE)}{BAR}>"


def qwen(template):
    markers = (*THINK, "<tool_call>", "</tool_call>")
    return Vocabulary(("<|endoftext|>", "<|im_start|>", "<|im_end|>"), markers, template=template)


def glm(template):
    markers = (
        *THINK,
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )
    special = ("[gMASK]", "<sop>", "<|assistant|>", "<|user|>", "<|endoftext|>", "<|observation|>")
    return Vocabulary(special, markers, template=template)


def deepseek(template):
    names = ("User", "Assistant", "tool calls begin", "tool calls end", "tool call begin", "tool call end")
    markers = (*THINK, *map(deepseeks, (*names, "tool sep")), f"{BAR}DSML{BAR}")
    return Vocabulary(
        (deepseeks("begin of sentence"), deepseeks("end of sentence")), markers, template=template
    )


def deepseek_calls(call):
    inside = deepseeks("tool call begin") + call + deepseeks("tool call end")
    return deepseeks("tool calls begin") + inside + deepseeks("tool calls end")


def kimi(template):
    names = ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
    markers = (*THINK, *(f"<|tool_{name}|>" for name in names))
    return Vocabulary(("[BOS]", "[EOS]", "<|im_middle|>", "<|im_end|>"), markers, template=template)


HERMES = f'<tool_call>\n{{"name": "forecast", "arguments": {ARGUMENTS}}}\n</tool_call>'
QWEN_XML = "<tool_call>\n<function=forecast>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>forecast{0}<arg_key>days</arg_key>{0}<arg_value>3</arg_value>{0}</tool_call>"
V3 = deepseek_calls(f"function{deepseeks('tool sep')}forecast\n```json\n{ARGUMENTS}\n```")
V3_1 = deepseek_calls(f"forecast{deepseeks('tool sep')}{ARGUMENTS}")
V4 = (
    '<@tool_calls>\n<@invoke name="forecast">\n<@parameter name="days" string="false">3</@parameter>\n'
    "</@invoke>\n</@tool_calls>"
).replace("@", f"{BAR}DSML{BAR}")
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.forecast:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>"
)
MINIMAX = (
    '<minimax:tool_call>\n<invoke name="forecast">\n<parameter name="days">3</parameter>\n</invoke>\n'
    "</minimax:tool_call>"
)
HARMONY = (
    f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{ARGUMENTS.replace(' ', '')}"
)
GEMMA_TOKENS = Vocabulary(
    (
        "<bos>",
        "<|turn>",
        "<|think|>",
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "<turn|>",
    ),
    template="google-gemma-4-31B-it",
)
MINIMAX_TOKENS = Vocabulary(
    ("]~!b[", "]~b]", "[e~["), (*THINK, "<minimax:tool_call>", "</minimax:tool_call>"), template="MiniMax-M2"
)
GRANITE_TOKENS = Vocabulary(
    ("<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>", "<|end_of_text|>"),
    template="ibm-granite-granite-3.3-2B-Instruct",
)
R1_TEMPLATE = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
TUNED = "Qwen1.5-MoE, OLMoE and Mixtral, if tuned to write `<tool_call>`"
MISTRAL = "Mistral Large 3, Mixtral 8x22B"

CHATS = {
    "qwen3.5": Chat("qwen3.5", qwen("Qwen3.5-4B"), f"{THOUGHT}\n</think>\n\n{QWEN_XML}", "Qwen3.5 and 3.6"),
    "qwen3-coder": Chat("qwen3", qwen("Qwen3-Coder"), QWEN_XML, "Qwen3-Coder"),
    "qwen3": Chat(
        "qwen3",
        qwen("Qwen-Qwen3-0.6B"),
        f"<think>\n{THOUGHT}\n</think>\n\n{HERMES}",
        "Qwen3 and Qwen3-Next that think",
    ),
    "qwen3-next": Chat(
        "qwen3-next", qwen("Qwen-Qwen2.5-7B-Instruct"), HERMES, "Qwen3 and Qwen3-Next Instruct"
    ),
    "qwen1.5": Chat("qwen1.5", qwen("Qwen-Qwen2.5-7B-Instruct"), HERMES, TUNED),
    "olmoe": Chat("olmoe", qwen("Qwen-Qwen2.5-7B-Instruct"), HERMES, TUNED),
    "gemma-4": Chat(
        "gemma-4",
        GEMMA_TOKENS,
        f"<|channel>thought\n{THOUGHT}<channel|><|tool_call>call:forecast{{days:3}}<tool_call|>",
        "Gemma 4",
        dict(enable_thinking=True),
    ),
    "minimax-m2": Chat("minimax-m2", MINIMAX_TOKENS, f"{THOUGHT}\n</think>\n\n{MINIMAX}", "MiniMax M2"),
    "glm-4.5": Chat(
        "glm-4.5", glm("GLM-4.6"), f"\n<think>{THOUGHT}</think>\n" + GLM.format("\n"), "GLM-4.5 and 4.6"
    ),
    "glm-4.7-flash": Chat(
        "glm-4.7-flash", glm("GLM-4.7-Flash"), f"{THOUGHT}</think>{GLM.format('')}", "GLM-4.7-Flash"
    ),
    "deepseek-r1": Chat("deepseek-v3", deepseek(R1_TEMPLATE), f"{THOUGHT}</think>{V3}", "DeepSeek R1"),
    "deepseek-v3": Chat("deepseek-v3", deepseek(R1_TEMPLATE)._replace(thinks=False), V3, "DeepSeek V3"),
    "deepseek-v3.1": Chat(
        "deepseek-v3",
        deepseek("deepseek-ai-DeepSeek-V3.1"),
        f"{THOUGHT}</think>{V3_1}",
        "DeepSeek V3.1",
        dict(thinking=True),
    ),
    "deepseek-v4": Chat("deepseek-v4", deepseek(""), f"{THOUGHT}</think>\n\n{V4}", "DeepSeek V4"),
    "kimi-k2": Chat("kimi-k2", kimi("Kimi-K2-Instruct"), KIMI, "Kimi K2 Instruct"),
    "kimi-k2-thinking": Chat(
        "kimi-k2", kimi("Kimi-K2-Thinking"), f"<think>{THOUGHT}</think>{KIMI}", "Kimi K2 Thinking"
    ),
    "mistral-large-3": Chat(
        "mistral-large-3",
        Vocabulary(("[TOOL_CALLS]", "[ARGS]", "</s>")),  # the converter chooses its template
        f"[TOOL_CALLS]forecast[ARGS]{ARGUMENTS}",
        MISTRAL,
    ),
    "mixtral": Chat(
        "mixtral",
        Vocabulary(
            ("<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "</s>"),
            template="mistralai-Mistral-Nemo-Instruct-2407",
        ),
        f'[TOOL_CALLS] [{{"name": "forecast", "arguments": {ARGUMENTS}}}]',
        MISTRAL,
    ),
    "granite": Chat(
        "granite",
        GRANITE_TOKENS,
        f'<|tool_call|>[{{"name": "forecast", "arguments": {ARGUMENTS}}}]',
        "Granite 3",
    ),
    "gpt-oss": Chat(
        "gpt-oss",
        Vocabulary(("<|call|>",), template="openai-gpt-oss-120b"),
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant{HARMONY}",
        "gpt-oss",
    ),
}


def converted(chat, folder, *options, vocabulary=None, edit=None):
    vocabulary = vocabulary or chat.vocabulary
    if chat.model == "deepseek-v4":
        saved = deepseek_v4.save_original(folder / "original", vocabulary)
    else:
        # vLLM reads gpt-oss's replies by their ids, so only the real vocabulary will do.
        real = vocabularies.save_harmony if chat.model == "gpt-oss" else None
        saved = save_original(
            chat.model, folder / "original", vocabulary, edit, real, max_position_embeddings=CONTEXT
        )
    return saved.converted(folder / "model.gguf", *options)


def _script(chat):
    """Cut the reply into tokens, of which no two are alike. Space between markers may be left out."""
    added = chat.vocabulary.special + chat.vocabulary.markers
    # A server holds GLM's calls to the grammar of 4.7, which has no new lines.
    reply = chat.reply.replace("\n", "") if chat.model.startswith("glm") else chat.reply
    pieces = []
    for stretch in re.split(f"({'|'.join(map(re.escape, added))})", reply):
        word = ""
        for letter in stretch:
            word += letter
            if stretch not in added and len(word) >= 5 and word not in pieces:
                pieces.append(word)
                word = ""
        if len(word) < 5 and word.strip() and len(stretch) >= 5 and stretch not in added:
            pieces[-1] += word
        elif word.strip():
            pieces.append(word)
    return [*pieces, chat.vocabulary.special[-1]]


def _ids_of(pieces, chat, folder):
    if chat.model == "gpt-oss":
        # Without its reasoning, in which two of the markers come again.
        return vocabularies.harmony().encode(f"{HARMONY}<|call|>", allowed_special="all")
    ids = vocabularies.ids_in(folder)
    spellings = (lambda text: text, vocabularies.in_bytes, lambda text: text.replace(" ", vocabularies.SPACE))
    return [next(ids[spell(piece)] for spell in spellings if spell(piece) in ids) for piece in pieces]


def scripted(chat, folder):
    """Return a file whose model gives the chat's reply to any prompt.

    Its layers add nothing, so each token depends only on the one before it.
    """
    pieces = _script(chat)
    added = chat.vocabulary.special + chat.vocabulary.markers
    vocabulary = chat.vocabulary._replace(words=tuple(each for each in pieces if each not in added))

    def follow_the_script(model):
        ids = _ids_of(pieces, chat, folder / "original")
        assert len(set(ids)) == len(ids) < model.config.hidden_size
        for name, tensor in model.state_dict().items():
            if re.search("o_proj|out_proj|down_proj|embed_tokens|lm_head", name):
                tensor.zero_()
        rope = model.config.rope_parameters
        if rope.get("rope_type") == "yarn":  # vLLM's table of positions ends at this length times the factor
            model.config.rope_parameters = rope | dict(original_max_position_embeddings=CONTEXT)
        embedding = model.get_input_embeddings().weight
        embedding[:, 0] = 1
        embedding[ids] = torch.eye(embedding.shape[1])[1 : len(ids) + 1]
        model.get_output_embeddings().weight[ids, range(len(ids))] = 1

    return converted(chat, folder, vocabulary=vocabulary, edit=follow_the_script)
