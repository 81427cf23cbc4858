"""A worker whose experts are wrong on the second rank alone."""

from vllm_moe_plugin.integrations.vllm.host.worker import HostWorker
from vllm_moe_plugin.plan.layer import PreparedLayer


class Worker(HostWorker):
    def load_model(self, *args, **kwargs):
        if self.rank == 1:
            PreparedLayer.run_experts = lambda _, x, *rest: 0 * x
        super().load_model(*args, **kwargs)
