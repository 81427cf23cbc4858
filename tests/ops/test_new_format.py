"""Importing `toy_format` is all that it takes to add a format."""

import importlib
import json
import sys

import pytest
import torch

from tests.samples import assert_close, sample
from vllm_moe_plugin.ops import Experts, Routing, run_experts
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.formats import FORMATS, KINDS
from vllm_moe_plugin.ops.measure.samples import MODELS
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.tools import main


@pytest.fixture(autouse=True)
def toy():
    importlib.import_module("tests.ops.toy_format")
    yield
    del FORMATS["toy"], KINDS["ToyWeight"], sys.modules["tests.ops.toy_format"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [1, 70])
def test_every_back_end(backend, tokens, gaudi):
    x, experts, *choice = sample(tokens, 8, 64, 32, dtype="fp32", format="toy")
    twin = Experts(*((-1 - each.data.float()) * each.scale[:, :, None] for each in experts.matrices))
    expected = run_experts(x, twin, *choice, "reference")
    assert_close(run_experts(x, experts, *choice, backend), expected)
    if backend != "reference":
        compiled = torch.compile(run_experts, backend="eager", fullgraph=True, dynamic=False)
        assert_close(compiled(x, experts, *choice, backend), expected)


def test_check(capsys, monkeypatch):
    monkeypatch.setitem(MODELS, "tiny", (Shape(8, 64, 32, 2), Routing(2)))
    assert main(["check", "tiny", "--format", "toy", "--backend", "triton", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"][0]["record"]["shape"]["up_format"] == "toy"


def test_audit(capsys):
    assert main(["audit", "olmoe", "--format", "toy", "--device", "gfx942", "--tokens", "1", "--json"]) == 0
    gemms = [each for each in json.loads(capsys.readouterr().out)["kernels"] if each["tile"]]
    assert [(each["format"], each["statistics"]["weight_load_bits"]) for each in gemms] == [("toy", 128)] * 2
