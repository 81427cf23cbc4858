"""A worker whose experts are wrong on the second rank alone."""

from vllm_moe_plugin._host.worker import HostWorker
from vllm_moe_plugin._layers import fast_path


class Worker(HostWorker):
    def load_model(self, *args, **kwargs):
        if self.rank == 1:
            fast_path.run_experts = lambda x, *_: 0 * x
        super().load_model(*args, **kwargs)
