"""A worker that writes a line for each call that reaches our Triton kernels once it is serving."""

import os
from unittest import mock

from vllm_moe_plugin.integrations.vllm.host.worker import HostWorker
from vllm_moe_plugin.integrations.vllm.serving.fast_path import AdoptedLayer
from vllm_moe_plugin.ops.backends.triton.block import BoundBlock
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts

CALL = "a call reached the plugin's kernels"


class Worker(HostWorker):
    def compile_or_warm_up_model(self):
        warmed = super().compile_or_warm_up_model()
        self._count_calls_of(BoundExperts)
        self._count_calls_of(BoundBlock)  # which launches its experts itself
        return warmed

    def _count_calls_of(self, kernels):
        run = getattr(kernels.__call__, "__wrapped__", kernels.__call__)

        def counted(*arguments, **options):
            os.write(2, f"{CALL} in engine {self.parallel_config.data_parallel_index}\n".encode())
            return run(*arguments, **options)

        counted.__wrapped__ = run
        kernels.__call__ = counted


class BypassedWorker(Worker):
    """Its layers are adopted and logged, and then run on vLLM's own path."""

    def load_model(self, *args, **kwargs):
        AdoptedLayer.serves = AdoptedLayer.inlines = lambda *_: False
        super().load_model(*args, **kwargs)


class ScoringWorker(Worker):
    def load_model(self, *args, **kwargs):
        from vllm.v1.worker.gpu.sample import logprob

        # Interpreted, vLLM's kernels for these two would take half a second a token.
        logprob.compute_token_logprobs = lambda logits, ids: (
            logits.float().log_softmax(1).gather(1, ids.long())
        )
        logprob._ranks_kernel = mock.MagicMock()
        super().load_model(*args, **kwargs)
