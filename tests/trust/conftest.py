from tests.plugin.conftest import config  # noqa: F401
