import pytest

from tests.real_vllm import config_for


@pytest.fixture
def config():
    return config_for()
