import functools

import pytest
from transformers import DeepseekV3Config

from tests.gguf.originals import save_original


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Gives a model's saved checkpoint, by its name in ORIGINALS. Tests share it, so none may change it."""
    return functools.cache(lambda name: save_original(name, tmp_path_factory.mktemp("original")))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(autouse=True)
def deepseeks_own_type(monkeypatch):
    """To read Kimi's config, vLLM 0.30 renames transformers' class for the whole process."""
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")
