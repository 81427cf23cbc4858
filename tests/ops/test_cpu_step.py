"""The small C kernels of a step, in each instruction set that this CPU has, beside torch and transformers."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere.modeling_cohere import apply_rotary_pos_emb as rotate_neighbours
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as rotate_halves

from tests.ops.cpu_kernels import INSTRUCTIONS_HERE, apart, built_for
from tests.samples import assert_close
from vllm_moe_plugin.ops import Routing, route
from vllm_moe_plugin.ops.backends.cpu import library, step

pytestmark = pytest.mark.xdist_group("cpu")
DTYPES = torch.float32, torch.float16, torch.bfloat16
PAGE = 4


@pytest.fixture(params=INSTRUCTIONS_HERE, autouse=True)
def each_build(request, monkeypatch):
    kernels = built_for(request.param)
    monkeypatch.setattr(library, "load", lambda: kernels)
    monkeypatch.setattr(library, "threads", lambda: 3)


def norm_as_in_vllm(x, weight, epsilon, dtype):
    """It rounds to the weight's type before it multiplies."""
    normalised = F.rms_norm(x.float(), x.shape[-1:], None, epsilon)
    return (normalised.to(weight.dtype) * weight).to(dtype)


def check_norm(draw, dtype):
    width = draw.choice([2, 7, 64, 131])
    x = apart(torch.randn(3, draw.randint(1, 4), width).to(dtype))
    residual = torch.randn_like(x)
    weight = torch.randn(width).to(draw.choice(DTYPES))
    out, _ = step.rms_norm(x, None, weight, 0.25)
    assert_close(out, norm_as_in_vllm(x, weight, 0.25, dtype))
    out, total = step.rms_norm(x, residual, weight, 1e-6)
    assert_close(out, norm_as_in_vllm(x.float() + residual, weight, 1e-6, dtype))
    assert torch.equal(total, x + residual)


def check_rotation(draw, dtype):
    size = draw.choice([6, 32, 50])
    rotating = draw.choice([4, size])
    halves_apart = draw.random() < 0.5
    x = apart(torch.randn(5, 3, size).to(dtype))
    positions = torch.randint(20, (5,))
    turns = torch.randn(20, rotating // 2)
    out = step.rotated(x, positions, torch.cat([turns.cos(), turns.sin()], 1), size, halves_apart)

    own = turns[positions].repeat(1, 2) if halves_apart else turns[positions].repeat_interleave(2, 1)
    leading = x[..., :rotating]
    expected, _ = (rotate_halves if halves_apart else rotate_neighbours)(
        leading, leading, own.cos().to(dtype), own.sin().to(dtype)
    )
    assert_close(out[..., :rotating], expected)
    if halves_apart and dtype != torch.float32:  # Cohere's function widens first
        assert torch.equal(out[..., :rotating], expected)
    assert torch.equal(out[..., rotating:], x[..., rotating:])


def attention_by_definition(query, keys, values, scale, window, sinks):
    """Attend from one token, `[heads, size]`, to tokens that end with itself."""
    group = len(query) // keys.shape[1]
    keys = keys[-(window or 0) :].float().repeat_interleave(group, 1)
    values = values[-(window or 0) :].float().repeat_interleave(group, 1)
    scores = scale * torch.einsum("hs,ths->th", query.float(), keys)
    if sinks is not None:
        scores = torch.cat([scores, sinks[None].float()])
    return torch.einsum("th,ths->hs", scores.softmax(0)[: len(keys)], values)


def check_attention(draw, dtype):
    """One request has no new tokens, and one too many. What no request has stored is NaN."""
    size = draw.choice([5, 32, 40])
    kv_heads = draw.randint(1, 3)
    heads = kv_heads * draw.randint(1, 3)
    options = 0.3, draw.choice([None, 1, 6]), draw.choice([None, torch.randn(heads).to(dtype)])
    counts = [1, 0, step.FEW_TOKENS + 1, draw.randint(2, step.FEW_TOKENS)]
    lengths = [count + draw.randint(0, 20) for count in counts]
    starts = [0, *itertools.accumulate(counts)]
    pages = torch.randperm(40).view(4, 10).int()
    cache = torch.full((40, kv_heads, PAGE, 2 * size), torch.nan, dtype=dtype)
    query = apart(torch.randn(starts[-1], heads, size).to(dtype))
    expected = torch.zeros(query.shape)
    for request, length in enumerate(lengths):
        keys, values = torch.randn(length + 1, 2, kv_heads, size).to(dtype).unbind(1)
        places = torch.arange(length)
        slots = pages[request, places // PAGE] * PAGE + places % PAGE
        step.store_in_cache(keys, values, F.pad(slots, (0, 1), value=-1), cache)
        for row in range(starts[request], starts[request + 1]):
            seen = length - (starts[request + 1] - 1 - row)
            expected[row] = attention_by_definition(query[row], keys[:seen], values[:seen], *options)
    assert cache.isfinite().sum() == sum(lengths) * kv_heads * 2 * size

    out = torch.zeros(query.shape, dtype=dtype)
    requests = step.Requests(torch.tensor(starts), torch.tensor(lengths).int(), pages)
    step.attend(requests, query, cache, out, *options)
    expected[starts[2] : starts[3]] = 0
    assert_close(out, expected)


def check_router(draw, dtype):
    experts = draw.choice([1, 5, 32, 300])
    routing = Routing(draw.randint(1, min(experts, 10)), renormalize=draw.random() < 0.5, scale=2.5)
    logits = (8 * torch.randn(9, experts + 3)).round().div(4).to(dtype)[:, 3:]  # with many ties
    logits[:4, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 500])
    weights, ids = step.route_by_softmax(routing, logits)
    expected_weights, expected_ids = route(logits, routing, None, "torch")
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)


CHECKS = check_norm, check_rotation, check_attention, check_router


def check_random_cases(check):
    for seed in range(24):
        torch.manual_seed(seed)
        check(random.Random(seed), DTYPES[seed % 3])


@pytest.mark.parametrize("check", CHECKS)
def test_random_cases(check):
    check_random_cases(check)


def test_an_index_outside_its_tensor_is_refused():
    token = torch.ones(1, 1, 2)
    cache = torch.zeros(2, 1, PAGE, 4)
    for position in (-1, 3):
        with pytest.raises(IndexError, match="outside the model's 3"):
            step.rotated(token, torch.tensor([position]), torch.ones(3, 2), 2, True)
    with pytest.raises(IndexError, match="outside the cache's 2 pages"):
        step.store_in_cache(token, token, torch.tensor([2 * PAGE]), cache)
    for end, length, page in [(2, 2, 0), (1, PAGE + 1, 0), (1, 1, 2), (1, 1, -1)]:
        requests = step.Requests(torch.tensor([0, end]), torch.tensor([length]), torch.tensor([[page]]))
        with pytest.raises(IndexError, match="reaches outside"):
            step.attend(requests, token, cache, torch.empty_like(token), 1, None, None)


def test_what_the_kernels_cannot_read_is_left_to_torch(monkeypatch):
    plain = torch.ones(2, 4)
    assert step.takes(plain)
    for other in (plain.T, plain.double(), plain.to("meta"), plain.clone().requires_grad_()):
        assert not step.takes(plain, other)
    monkeypatch.setattr(library, "missing", lambda: "there is no compiler")
    assert not step.takes(plain)
