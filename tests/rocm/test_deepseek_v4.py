"""DeepSeek V4 from GGUF, on vLLM's ROCm platform. Its attention needs a card, and does not run here."""

import inspect
import os
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from vllm import _aiter_ops, _custom_ops
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from tests.gguf import deepseek_v4
from tests.gguf.loaded import weights_of
from tests.real_vllm import config_for, inspecting_in_process, on_plugin, runners_of, step
from tests.rocm.layers import Card, use_aiter
from tests.samples import assert_close
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.integrations.gguf.loader import linear
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.host import moe

pytestmark = pytest.mark.xdist_group("deepseek_v4")
# vLLM's modules that hold several of the published tensors, in the order of their rows.
FUSED = {
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "fused_wkv_wgate": ("wkv", "wgate"),
    "gate_up_proj": ("w1", "w3"),
    "down_proj": ("w2",),
}
RENAMED = {"embed_tokens": "embed", "lm_head": "head", "e_score_correction_bias": "bias"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek_v4")
    return deepseek_v4.save_original(folder / "original").converted(folder / "model.gguf")


class OnTheCpu(TorchFunctionMode):
    """The model names the card for some buffers, and its gate asks for a product that only a card has."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if func is torch.mm and (dtype := kwargs.pop("out_dtype", None)):
            args = [each.to(dtype) for each in args]
        return func(*args, **kwargs)


def loaded(path):
    sizes = dict(max_num_batched_tokens=128, max_num_seqs=2)
    in_torch = dict(custom_ops=["none"])  # the shared expert's activation, which is compiled for the card
    config = config_for(path, dtype="bfloat16", compilation_config=in_torch, **sizes)
    config.device_config.device = torch.device("cpu")
    config.device_config.device_type = "cpu"
    with (
        set_current_vllm_config(config),
        inspecting_in_process(),
        OnTheCpu(),
        rounding_as_hardware(),
        mock.patch.object(torch.cuda, "Stream"),
        mock.patch.object(torch.ops._C, "silu_and_mul_with_clamp", create=True),
        mock.patch.object(torch.accelerator, "max_memory_allocated", return_value=0),
        mock.patch.object(startup, "platform_on", lambda *_: Card(timed=False)),
        mock.patch.object(linear, "platform_on", lambda *_: Card(timed=False)),
    ):
        return get_model(vllm_config=config), config


def published_form(name, published):
    """Return what one of vLLM's parameters should hold."""
    name = ".".join(RENAMED.get(part, part) for part in name.removeprefix("model.").split("."))
    block, is_table, table = name.partition(".experts.routed_experts.")
    if is_table:
        parts = ("w1", "w3") if table == "w13_weight" else ("w2",)
        return torch.stack(
            [
                torch.cat([published.pop(f"{block}.experts.{expert}.{part}.weight") for part in parts])
                for expert in range(deepseek_v4.EXPERTS)
            ]
        )
    for module, parts in FUSED.items():
        if f".{module}." in name:
            return torch.cat([published.pop(name.replace(module, part)) for part in parts])
    return published.pop(name)


def equals_transformers(converted, types, resident, scratch):
    use_aiter(True)
    twin = deepseek_v4.build(deepseek_v4.vocabulary_size(converted))
    path = converted
    if types in deepseek_v4.EXPERT_TYPES:
        path = deepseek_v4.as_antirezs(converted, twin, scratch / "antirez.gguf", types)
    settings = dict(VLLM_MOE_PLUGIN_RESIDENT=resident, VLLM_MOE_PLUGIN_CACHE=str(scratch))
    settings["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"  # a CPU has no second stream
    with mock.patch.dict(os.environ, settings):
        model, config = loaded(path)

    published = deepseek_v4.published_tensors(twin, scratch / "published")
    for name, found in weights_of(model).items():
        expected = published_form(name, published).to(found.dtype)
        torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-7, msg=name)
    assert not published, "the model has no place for these"
    if types in deepseek_v4.EXPERT_TYPES:
        attention = model.model.layers[2].attn
        assert all(
            hasattr(each, "packed_0") for each in (attention.fused_wqa_wkv, attention.wq_b, attention.wo_b)
        )

    # vllm-gguf-plugin's kernels would drop the clamp, so they may be no fallback.
    assert on_plugin(model) == [True] * 5 and all(
        each.routed_experts.quant_method.owned for each in runners_of(model)
    )
    for ours, theirs in zip(model.model.layers, twin.model.layers, strict=True):
        x = torch.randn(5, twin.config.hidden_size).bfloat16()
        ids = torch.randint(twin.config.vocab_size, (5,))
        with (
            step(config),
            OnTheCpu(),
            rounding_as_hardware(),
            # vLLM's router for the hash layers is in its compiled library.
            mock.patch.object(_custom_ops, "topk_hash_softplus_sqrt", moe.topk_hash_softplus_sqrt),
        ):
            assert_close(ours.ffn(x, ids), theirs.mlp(x.float()[None], ids[None])[0])
    pool = model.moe_plugin.pool
    assert (pool is None) if resident == "1" else pool.entries == 10 and pool.counts().misses > 0


@pytest.mark.parametrize("resident", ["1", "0.25"])
@pytest.mark.parametrize("types", ["MXFP4", *deepseek_v4.EXPERT_TYPES])
@pytest.mark.slow
def test_its_parameters_and_its_moe_blocks_equal_transformers(types, resident, converted, on_rocm, tmp_path):
    on_rocm("gfx1100", equals_transformers, converted, types, resident, tmp_path)


def refusal(path, aiter, installed=True):
    use_aiter(aiter)
    with mock.patch.object(_aiter_ops, "IS_AITER_FOUND", installed):
        try:
            config_for(path, dtype="bfloat16")
        except ValueError as error:
            return str(error)
    assert current_platform.is_rocm()
    return None


@pytest.mark.slow
def test_what_each_card_lacks_is_named_before_loading(converted, on_rocm):
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    for card in ("gfx1201", "gfx942"):
        assert on_rocm(card, refusal, converted, True) is None
        assert on_rocm(card, refusal, converted, False).endswith("on this card; set VLLM_ROCM_USE_AITER=1")
        assert "install AMD's aiter package" in on_rocm(card, refusal, converted, True, False)
    assert on_rocm("gfx1100", refusal, converted, True) is None
    # Only some releases of vLLM have a path without AITER for this card.
    has_own_path = "on_gfx11()" in inspect.getsource(SparseAttnIndexer.forward_hip)
    assert (on_rocm("gfx1100", refusal, converted, False) is None) == has_own_path
    assert on_rocm("gfx950", refusal, converted, False, False) is None
    assert "no kernel for its sparse attention on this card" in on_rocm("gfx90a", refusal, converted, True)
