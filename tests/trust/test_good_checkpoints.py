"""Odd but good checkpoints start and are right, by every loader and way of updating that runs on a CPU."""

import contextlib
import functools
import json
import os
import random
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from tests import ranks, workers
from tests.families import build
from tests.producers import BLOCK_FP8, PRODUCERS, block_fp8, gptq, save_packed
from tests.real_vllm import config_for, on_plugin, step
from tests.rocm.rank import forked_rank
from vllm_moe_plugin import patches, settings
from vllm_moe_plugin.ops.measure.compare import row_error, tolerance

pytestmark = pytest.mark.xdist_group("gfx942")
HIDDEN = 256
WIDTH = 128


def gptq_by_rows():
    """`group_size` is -1."""
    scheme = gptq(4, 32, symmetric=True)[0] | dict(group_size=-1)
    return scheme, lambda matrix: gptq(4, matrix.shape[1], symmetric=True)[1](matrix)


# The file's config and packer, and what vLLM is asked to make of it as it loads.
FORMATS = {
    "bf16": (None, None, {}),
    "block FP8": (BLOCK_FP8, block_fp8, {}),
    "block FP8, requantised": (BLOCK_FP8, block_fp8, dict(quantization_config={"moe": "fp8_per_channel"})),
    "online FP8": (None, None, dict(quantization_config={"moe": "fp8_per_tensor"})),
    "online FP8 by rows": (None, None, dict(quantization_config={"moe": "fp8_per_channel"})),
    "GPTQ by rows": (*gptq_by_rows(), {}),
    **{
        name: (*PRODUCERS[name][1:], {})
        for name in ("ModelOpt FP8", "AWQ", "GPTQ", "CT W8A8", "CT W4A16", "CT MXFP4", "CT NVFP4 weight-only")
    },
}
ODDITIES = {
    "nothing": lambda experts: None,
    "a near-dead expert": lambda experts: experts.gate_up_proj[1].mul_(1e-6),
    "a near-dead gate": lambda experts: experts.gate_up_proj[1, :WIDTH].mul_(1e-6),
    "near-dead rows": lambda experts: experts.down_proj[:, : HIDDEN // 2].mul_(1e-6),
    "dead neurons": lambda experts: experts.gate_up_proj[:, 16:48].mul_(1e-30),
    "an outlier": lambda experts: experts.down_proj[:, 5, 7].fill_(3),
}
LOADERS = (
    "auto",
    "eager",
    "shuffled shards",
    "pt",
    "npcache",
    "sharded_state",
    "runai_streamer",
    "tensorizer",
)
UPDATES = ("none", "direct", "layerwise", "iterator", "planned", "kernel format", "in part")


class Case(NamedTuple):
    format: str
    oddity: str = "nothing"
    loader: str = "auto"
    update: str = "none"
    dtype: str = "bfloat16"
    family: str = "qwen3_moe"


def is_possible(case):
    """vLLM's own limits, whatever the plugin does."""
    is_online = bool(FORMATS[case.format][2])
    if case.loader == "tensorizer" and case.format != "bf16":
        return False  # it casts every tensor to the model's dtype
    if case.loader == "npcache" and re.search("block FP8|ModelOpt|NVFP4", case.format):
        return False  # NumPy has no FP8
    if case.loader in ("sharded_state", "tensorizer") and (is_online or case.update != "none"):
        return False  # they hold what vLLM has processed, under its own names
    if case.update == "in part" and case.format != "bf16":
        return False  # it would not process quantised tensors again
    return not (case.update == "planned" and is_online)


def drawn(seed):
    draw = random.Random(seed)
    choices = FORMATS, ODDITIES, LOADERS, UPDATES, ("bfloat16", "float16"), ("qwen3_moe", "olmoe")
    while True:
        case = Case(*(draw.choice(list(each)) for each in choices))
        if is_possible(case):
            return case


FOUND = [
    Case("block FP8, requantised"),
    Case("bf16", update="planned"),
    Case("online FP8", "a near-dead gate"),
    Case("online FP8", "near-dead rows"),
    Case("GPTQ by rows"),
    Case("bf16", loader="tensorizer"),
    Case("CT NVFP4 weight-only", loader="sharded_state"),
]


@pytest.mark.parametrize("case", FOUND, ids=lambda case: ", ".join(case))
def test_what_once_stopped_a_good_server(on_rocm, case):
    on_rocm("gfx942 with no process group", ranks.forked, 1, is_served, case)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(each, marks=pytest.mark.slow) for each in range(5, 160))]
)
def test_whatever_vllm_serves_is_served(on_rocm, seed):
    on_rocm("gfx942 with no process group", served_or_not_by_vllm_either, drawn(seed))


def served_or_not_by_vllm_either(case):
    """A failure is excused only if vLLM alone fails in the same words."""
    ours = failure_of(case, with_the_plugin=True)
    if ours:
        theirs = failure_of(case, with_the_plugin=False)
        assert theirs.splitlines()[-1:] == ours.splitlines()[-1:], f"{case}: {ours}\nvLLM alone: {theirs}"


def failure_of(case, with_the_plugin):
    try:
        ranks.forked(1, is_served, case, with_the_plugin)
    except AssertionError as failure:
        return str(failure)
    return ""


def save(case, folder, seed):
    folder.mkdir()
    twin = build(
        case.family, hidden_size=HIDDEN, intermediate_size=WIDTH, moe_intermediate_size=WIDTH, num_experts=3
    )
    torch.manual_seed(seed)
    for layer in twin.model.layers:
        for table in layer.mlp.parameters():
            table.normal_(std=0.06)
        ODDITIES[case.oddity](layer.mlp.experts)
    twin = save_packed(twin.bfloat16(), folder, *FORMATS[case.format][:2]).float()
    config = json.loads((folder / "config.json").read_text())
    if "GPTQ" in case.format and case.loader in ("pt", "npcache"):
        # vLLM learns this from the headers of safetensors. With neither, it takes every layer as quantised.
        config["quantization_config"]["modules_in_block_to_quantize"] = [["mlp.experts"]]
    (folder / "config.json").write_text(
        json.dumps({key: each for key, each in config.items() if each is not None})
    )
    return twin


def tensors_in(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def loaded(case, folder, **options):
    config = config_for(folder, dtype=case.dtype, **FORMATS[case.format][2], **options)
    config.device_config.device = torch.device("cpu")
    config.device_config.device_type = "cpu"
    with set_current_vllm_config(config), reading_to_the_cpu():
        return get_model(vllm_config=config), config


@contextlib.contextmanager
def reading_to_the_cpu():
    """Two loaders would read straight onto the card."""
    from vllm.model_executor.model_loader import tensorizer, weight_utils

    platform = mock.Mock(wraps=weight_utils.current_platform, device_type="cpu", is_cuda_alike=lambda: False)
    torchs = mock.Mock(wraps=torch, accelerator=mock.Mock(current_device_index=lambda: 0))
    with (
        mock.patch.object(weight_utils, "current_platform", platform),
        mock.patch.multiple(tensorizer, current_platform=platform, torch=torchs, get_mem_usage=str),
    ):
        yield


def for_the_loader(case, folder):
    """Store the checkpoint as the loader takes it, and return the engine's arguments."""
    tensors = tensors_in(folder)
    if case.loader == "auto":
        return {}
    if case.loader == "eager":
        return dict(load_format="safetensors", safetensors_load_strategy="eager")
    if case.loader == "tensorizer":
        from vllm.model_executor.model_loader.tensorizer import TensorizerConfig, serialize_vllm_model

        model, config = loaded(case, folder)
        place = dict(tensorizer_uri=str(folder / "model.tensors"))
        with mock.patch(
            "vllm.model_executor.model_loader.tensorizer.serialize_extra_artifacts"
        ):  # from the hub
            serialize_vllm_model(model, TensorizerConfig(**place), config.model_config)
        return dict(load_format="tensorizer", model_loader_extra_config=place)
    if case.loader == "sharded_state":
        model = loaded(case, folder)[0]
        for name, buffer in model.named_buffers():
            if re.search(
                r"attn\._[qkv]_scale", name
            ):  # or vLLM cannot load its own state of compressed-tensors
                buffer.data = buffer.reshape(())
        ShardedStateLoader.save_model(model, str(folder))
    if case.loader == "shuffled shards":
        names = random.Random(0).sample(list(tensors), len(tensors))
        for part in range(3):
            save_file({name: tensors[name] for name in names[part::3]}, folder / f"model-{part}.safetensors")
    if case.loader in ("pt", "npcache"):
        # NumPy has no bf16.
        wide = {
            name: each.float() if each.dtype == torch.bfloat16 else each for name, each in tensors.items()
        }
        torch.save(wide, folder / ("model.pt" if case.loader == "pt" else "pytorch_model.bin"))
    if case.loader != "runai_streamer":
        (folder / "model.safetensors").unlink()
    return {} if case.loader == "shuffled shards" else dict(load_format=case.loader)


def update(case, model, config, folder):
    tensors = tensors_in(folder)
    if case.update in ("direct", "layerwise"):
        for_the_loader(case, folder)
        workers.reloaded(model, config, folder)
    elif case.update == "iterator":
        workers.reloaded_from(model, config, random.Random(1).sample(list(tensors.items()), len(tensors)))
    elif case.update == "planned":
        workers.updated_by_plan(model, config, tensors)
    elif case.update == "kernel format":
        other = loaded(case, folder)[0]
        workers.reloaded_from(model, config, [(n, each.data) for n, each in other.named_parameters()], False)
    else:  # as a trainer that sends some tensors at a time, and has vLLM finish after each
        from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

        for part in ("gate_proj", "down_proj", ""):
            model.load_weights((name, each) for name, each in tensors.items() if part in name)
            finalize_model_weights(model)


def is_served(case, with_the_plugin=True):
    """Without the plugin, vLLM's kernels need the card, so it is only seen to load."""
    os.environ["VLLM_RELOAD_MODE"] = "layerwise" if case.update == "layerwise" else "auto"
    if not with_the_plugin:
        os.environ[settings.BACKEND] = "off"
        patches.undo(["layers", *patches.BEFORE_CONFIGS, *patches.WITH_LAYERS])
    with (
        tempfile.TemporaryDirectory() as name,
        forked_rank(backends=("torch",)),
    ):
        old, new = Path(name, "old"), Path(name, "new")
        twin = save(case, old, seed=0)
        model, config = loaded(case, old, **for_the_loader(case, old))
        check = functools.partial(assert_right, case, model, config) if with_the_plugin else lambda _: None
        check(twin)
        if case.update != "none":
            twin = save(case, new, seed=1)
            with reading_to_the_cpu():
                update(case, model, config, new)
            check(twin)


def assert_right(case, model, config, twin):
    assert on_plugin(model) == [True, True], model.moe_plugin.report.lines
    torch.manual_seed(2)
    x = torch.randn(7, HIDDEN).bfloat16()
    given = x.to(config.model_config.dtype)[
        None if case.family == "olmoe" else slice(None)
    ]  # run by transformers
    # Quantised as they load, the weights are FP8 where the twin's are not.
    limit = tolerance(torch.bfloat16, fp8_activations=bool(FORMATS[case.format][2]))
    for ours, theirs in zip(model.model.layers, twin.model.layers, strict=True):
        with step(config):
            error = row_error(ours.mlp(given.clone()).view_as(x), theirs.mlp(x[None].float())[0])
        assert error <= limit, error
