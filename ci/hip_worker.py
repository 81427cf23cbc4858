"""A worker in vLLM's CPU mode whose MoE blocks run on a HIP runtime."""

import contextlib
import multiprocessing
from unittest import mock

from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.integrations.vllm.host.worker import HostWorker

from .hip_card import HipCard


class Worker(HostWorker):
    """This worker attaches a card while it loads the model, and keeps it until it shuts down."""

    def load_model(self, *args: object, **kwargs: object) -> None:
        multiprocessing.current_process().daemon = False  # or it could not start the card's process
        self._attachment = contextlib.ExitStack()
        self.card = self._attachment.enter_context(HipCard().attached())
        with mock.patch.object(startup, "platform_on", lambda *_: self.card.platform):
            super().load_model(*args, **kwargs)

    def take_counts(self) -> tuple[dict[str, int], list[str]]:
        """Return what has been launched and compiled since the last call."""
        counts = dict(self.card.launched), list(self.card.compiled)
        self.card.launched.clear()
        self.card.compiled.clear()
        return counts

    def shutdown(self) -> None:
        self._attachment.close()
        super().shutdown()
