import json

import pytest

from tests.real_vllm import config_for
from vllm_moe_plugin.ops.measure import samples
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.tools import main


@pytest.fixture
def config():
    return config_for()


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setitem(samples.MODELS, "tiny", (Shape(8, 64, 32, 2), samples.Routing(2)))

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        if status == 2:
            (line,) = err.strip().splitlines()
            return line
        return json.loads(out) if "--json" in arguments else out

    return run
