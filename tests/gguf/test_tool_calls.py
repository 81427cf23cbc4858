"""From the file alone, and with the manual's flags, a reply's tool call and its reasoning are parsed."""

import json
import re
from pathlib import Path

import openai
import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.tokenizers import get_tokenizer

from tests.engines.engine import SMALL, vllm_serve
from tests.gguf import chats
from tests.gguf.chats import CALL, CHATS, QUESTION, TOOLS
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.families import config_of
from vllm_moe_plugin.integrations.gguf.model.folder import folder_for
from vllm_moe_plugin.integrations.gguf.model.parsers import PARSERS, parsers_for

SERVED = [name for name in CHATS if name != "deepseek-v4"]  # which CPU mode cannot run


def parsers_of(path):
    file = opened(path)
    return parsers_for(config_of(file)["model_type"], file.chat_template)


def test_the_manual_has_the_table():
    page = (Path(__file__).parents[2] / "docs/llama-cpp.md").read_text()
    rows = re.findall(r"^\| (.+) \| `(\w+)` \| (?:`(\w+)` )?\|$", page.partition("## Tool calls")[2], re.M)
    assert rows == [(each.models, each.tool_calls, each.reasoning) for each in PARSERS]


def test_every_row_has_a_chat():
    assert {chat.parsers for chat in CHATS.values()} == {each.models for each in PARSERS}


def test_a_model_that_knows_no_tools_has_no_parsers():
    assert parsers_for("olmoe", "{{ messages }}") is None and parsers_for("novel", "<tool_call>") is None


def joined(deltas):
    """Return the reasoning, the content and the calls that a stream adds up to."""
    deltas = [each for each in deltas if each]
    functions = [call.function for each in deltas for call in each.tool_calls or () if call.function]
    name = "".join(each.name or "" for each in functions)
    arguments = "".join(each.arguments or "" for each in functions)
    reasoning = "".join(getattr(each, "reasoning", None) or "" for each in deltas)
    content = "".join(each.content or "" for each in deltas)
    return reasoning.strip(), content.strip(), [(name, json.loads(arguments))] if functions else []


def whole(reasoning, content, functions):
    calls = [(each.name, json.loads(each.arguments)) for each in functions or ()]
    return (reasoning or "").strip(), (content or "").strip(), calls


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=pytest.mark.slow) if each == "gpt-oss" else each for each in CHATS]
)
def test_the_tokenizer_and_the_parsers_agree(name, tmp_path):
    """As the server does it, with no engine: the parsers say which tokens are dropped from the text."""
    chat = CHATS[name]
    file = opened(chats.converted(chat, tmp_path))
    row = parsers_of(file.path)
    assert row.models == chat.parsers
    folder = folder_for(file, config_of(file), {}, with_tokenizer=True)
    tokenizer = get_tokenizer(folder, tokenizer_mode="deepseek_v4" if name == "deepseek-v4" else "auto")
    kind = ParserManager.get_parser(row.tool_calls, row.reasoning, True, is_harmony=name == "gpt-oss")

    def started():
        request = ChatCompletionRequest(messages=QUESTION, tools=TOOLS, chat_template_kwargs=chat.options)
        parser = kind(tokenizer, request.tools, chat_template_kwargs=chat.options)
        return parser, parser.adjust_request(request)

    options = dict(chat.options, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(QUESTION, **options), add_special_tokens=False)
    ending = chat.vocabulary.special[-1] if name == "gpt-oss" else ""  # its parser reads the stop token too
    ids = tokenizer.encode(chat.reply + ending, add_special_tokens=False)
    expected = chat.reasoning, "", [CALL]

    parser, request = started()
    drops_special_tokens = request.skip_special_tokens is not False
    texts = [tokenizer.decode(ids[:end], drops_special_tokens) for end in range(len(ids) + 1)]
    assert whole(*parser.parse(texts[-1], request, True, ids)) == expected

    parser, request = started()
    deltas = [
        parser.parse_delta(after[len(before) :], [token], request, prompt, finished=place == len(ids) - 1)
        for place, (token, before, after) in enumerate(zip(ids, texts, texts[1:], strict=False))
    ]
    assert joined(deltas) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_a_served_file_calls_its_tool(name, tmp_path):
    chat = CHATS[name]
    path = chats.scripted(chat, tmp_path)
    log = tmp_path / "server.log"
    options = SMALL | dict(max_model_len=chats.CONTEXT, max_num_batched_tokens=2048)
    del options["skip_tokenizer_init"]
    with vllm_serve(log, path, "--plugins=moe", *parsers_of(path).flags(), options=options):
        address = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
        request = dict(model=str(path), messages=QUESTION, tools=TOOLS, temperature=0, max_tokens=64)
        request["extra_body"] = dict(chat_template_kwargs=chat.options)
        (reply,) = client.chat.completions.create(**request).choices
        stream = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    expected = "" if name == "gpt-oss" else chat.reasoning, "", [CALL]
    functions = [each.function for each in reply.message.tool_calls or ()]
    assert whole(getattr(reply.message, "reasoning", ""), reply.message.content, functions) == expected
    assert joined(each.delta for each in stream) == expected
    assert reply.finish_reason == stream[-1].finish_reason == "tool_calls"
