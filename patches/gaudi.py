"""vllm-gaudi moves and converts a model after its loader returns, so adoption waits for that."""

import functools
from collections.abc import Callable
from typing import Any

from .record import Patch, patch

PATCHES: list[Patch] = []
waiting: list[Callable[[], None]] = []  # an adoption for each model that has loaded: the target's, a draft's


@patch(
    PATCHES,
    "vllm_gaudi.v1.worker.hpu_model_runner:HPUModelRunner._maybe_compile",
    ("self",),
    reason="Plans and tries the layers as they will serve: on the card, and after INC has converted them",
    remove_when="vllm-gaudi calls plugins after converting a model",
)
def _before_compiling(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def _maybe_compile(self: Any, *args: Any, **kwargs: Any) -> Any:
        while waiting:
            waiting.pop(0)()
        return upstream(self, *args, **kwargs)

    return _maybe_compile
