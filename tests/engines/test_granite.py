"""Pretrained Granite. These download 2.7 GB, and print their figures."""

import json
import math
import re
import time
from pydoc_data.topics import topics

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import llama_cpp
from tests.engines.engine import assert_kernels_ran, generate, vllm_serve
from tests.gguf_files import save_gguf
from vllm_moe_plugin import register_transformers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES, PASSAGE = 6, 256  # conda-forge builds llama.cpp for any x86, so it is slow


def manual():
    return " ".join(" ".join(topics[name] for name in ("objects", "types", "execmodel", "compound")).split())


@pytest.fixture
def granite():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).requires_grad_(False)


def tables_of(model):
    return [layer.block_sparse_moe.experts for layer in model.model.layers]


def test_triton_kernels_give_transformers_tokens(granite, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer.encode("The capital of France is")
    expected = granite.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
    job = dict(model=GRANITE, dtype="bfloat16", prompts=[prompt], max_num_batched_tokens=32, max_model_len=32)
    answer, log = generate(tmp_path, job, time_limit=3000)
    print(answer["tokens"][0], repr(tokenizer.decode(answer["tokens"][0])))
    assert_kernels_ran(log, layers=24)
    assert "moe plugin: 24/24 layers on triton" in log and answer["tokens"] == [expected.tolist()]


def test_transformers_generates_the_same_text(granite):
    register_transformers()
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer("The three primary colours are", return_tensors="pt")
    expected = granite.float().generate(**prompt, max_new_tokens=24, do_sample=False)
    granite.set_experts_implementation("vllm_moe")
    print(repr(tokenizer.decode(expected[0])))
    assert torch.equal(granite.generate(**prompt, max_new_tokens=24, do_sample=False), expected)


def test_it_answers_with_three_eighths_of_its_experts_resident(granite, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", "0.375")
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer.encode("The capital of France is")
    expected = granite.float().generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[
        0, len(prompt) :
    ]
    answer, log = generate(tmp_path, dict(model=GRANITE, prompts=[prompt], new_tokens=8), backend="auto")
    print(repr(tokenizer.decode(answer["tokens"][0])), answer["report"])
    assert "37.5% of the experts are resident: 288 of 768" in log and answer["tokens"] == [expected.tolist()]


def quantised_file(granite, preset, folder):
    tokenizer, types = AutoTokenizer.from_pretrained(GRANITE), {"gate_inp": "F32", "": "F16"}
    source = save_gguf(granite, folder / "f16.gguf", types, tokenizer=tokenizer)
    llama_cpp.run("llama-quantize", source, path := folder / "model.gguf", preset)
    source.unlink()
    return path


@pytest.mark.parametrize("preset", ["Q4_K_M", "MXFP4_MOE"])
def test_a_gguf_file_alone_streams_a_reply_and_calls_a_tool(granite, preset, tmp_path, monkeypatch):
    """It prints the tokens a second of both engines, on two threads."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    path, log = quantised_file(granite, preset, tmp_path), tmp_path / "server.log"
    said = llama_cpp.run("llama-bench", "-m", path, "-p", 0, "-n", 64, "-t", 2, "-r", 2)
    options = dict(max_model_len=1024, enforce_eager=True, max_num_seqs=2, max_num_batched_tokens=512)
    flags = "--plugins=moe", "--enable-auto-tool-choice", "--tool-call-parser=granite"
    city = dict(type="object", properties=dict(city=dict(type="string")), required=["city"])
    tool = dict(name="get_weather", description="Get the current weather in a city", parameters=city)
    with vllm_serve(log, path, *flags, options=options) as ask:

        def chat(question, **body):
            messages = [dict(role="user", content=question)]
            return ask("/v1/chat/completions", dict(body, messages=messages, temperature=0, max_tokens=64))

        def seconds(count):
            start = time.perf_counter()
            ask("/v1/completions", dict(prompt="Once", max_tokens=count, temperature=0, ignore_eos=True))
            return time.perf_counter() - start

        events = chat("What is the capital of France? Answer in one sentence.", stream=True)
        called = chat("What is the weather in Boston?", tools=[dict(type="function", function=tool)])
        speed = 32 / (seconds(33) - seconds(1))
    pieces = [json.loads(each)["choices"][0] for each in re.findall(r"data: (\{.*)", events)]
    reply = "".join(each["delta"].get("content") or "" for each in pieces)
    theirs = re.search(r"tg64 \| +([\d.]+)", said)[1]
    print(f"{preset}: {reply!r}; {speed:.1f} tokens a second, and {theirs} in llama.cpp")
    assert "Paris" in reply and len(pieces) > 3 and pieces[-1]["finish_reason"] == "stop"
    (call,) = json.loads(called)["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "get_weather",
        {"city": "Boston"},
    )
    assert "moe plugin: 24/24 layers on cpu" in log.read_text()


@pytest.mark.parametrize(
    ("preset", "dtype"), [("Q4_K_M", "float32"), ("Q4_K_M", "bfloat16"), ("IQ3_M", "float32")]
)
def test_a_real_gguf_file_beside_llama_cpp(granite, preset, dtype, tmp_path):
    """llama.cpp scores the second half of each passage."""
    tokenizer, half = AutoTokenizer.from_pretrained(GRANITE), PASSAGE // 2
    path = quantised_file(granite, preset, tmp_path)
    (tmp_path / "text").write_text(text := manual()[:30000])
    said = llama_cpp.run(
        "llama-perplexity", "-m", path, "-f", tmp_path / "text", "-c", PASSAGE, "--chunks", PASSAGES, "-t", 1
    )
    theirs = float(re.search(r"PPL = ([\d.]+)", said)[1])
    question = "The capital of France is"
    (their_answer,) = llama_cpp.greedy_tokens(path, [tokenizer.encode(question)], 2, tmp_path)
    tokens = json.loads(
        llama_cpp.run(
            "llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"
        )
    )

    options = dict(dtype=dtype, max_model_len=PASSAGE + 1, enforce_eager=True, max_num_seqs=4)
    options |= dict(max_num_batched_tokens=4 * PASSAGE, worker_cls="tests.engines.watched.ScoringWorker")
    with vllm_serve(log := tmp_path / "server.log", path, "--plugins", "moe", options=options) as ask:
        (answer,) = json.loads(ask("/v1/completions", dict(prompt=question, max_tokens=2, temperature=0)))[
            "choices"
        ]
        passages = torch.tensor(tokens[: PASSAGE * PASSAGES]).view(PASSAGES, PASSAGE).tolist()
        scored = json.loads(ask("/v1/completions", dict(prompt=passages, max_tokens=1, prompt_logprobs=0)))[
            "choices"
        ]
        assert json.loads(ask("/tokenize", dict(prompt=text[:2000])))["tokens"] == tokenizer.encode(
            text[:2000]
        )
    scores = [
        next(iter(each.values()))["logprob"]
        for reply in scored
        for each in reply["prompt_logprobs"][half + 1 :]
    ]
    ours = math.exp(-sum(scores) / len(scores))
    kinds = {each.tensor_type.name for each in gguf.GGUFReader(path).tensors if "_exps" in each.name}
    print(
        f"{preset} {sorted(kinds)}: {answer['text']!r}; perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp"
    )
    assert "moe plugin: 24/24 layers on cpu" in log.read_text()
    assert answer["text"] == tokenizer.decode(their_answer) == " Paris"
    assert abs(ours / theirs - 1) < 0.02
