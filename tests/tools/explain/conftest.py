import json

import pytest
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tools.explain.asking import QWEN


@pytest.fixture
def explain(cli, tmp_path):
    """Explains a family's default config with some changes, or by default Qwen3-30B-A3B."""

    def run(*flags, family="qwen3_moe", status=0, **changes):
        named = dict(architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]])
        config = AutoConfig.for_model(family, **named, **(QWEN if family == "qwen3_moe" else {})).to_dict()
        (tmp_path / "config.json").write_text(json.dumps(config | dict(dtype="bfloat16") | changes))
        return cli("explain", tmp_path, *flags, status=status)

    return run
