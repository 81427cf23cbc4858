"""One rank of a case: vLLM's own loading, LoRA, EPLB, sleep and updates round real layers, with no engine."""

import contextlib
import dataclasses
import os
import zlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from tests import eplb, workers
from tests.pairs.checkpoints import EXPERTS, HIDDEN, LAYERS
from tests.real_vllm import config_for, inspecting_in_process, runners_of
from tests.rocm.rank import Communicator, forked_rank
from tests.stand_ins import habana, vllm_gaudi, vllm_gaudi_methods
from vllm_moe_plugin import patches, runners, settings
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.ops.measure.compare import row_errors, tolerance

TOKENS = 6  # on each engine


@contextlib.contextmanager
def on_rocm(case):
    # The interpreter is slow, and other tests hold the kernels to the torch back end.
    backends = ("triton", "torch") if zlib.crc32(str(case).encode()) % 4 == 0 else ("torch",)
    with forked_rank(backends):
        yield


@contextlib.contextmanager
def on_gaudi(case):
    with pytest.MonkeyPatch.context() as patch, inspecting_in_process():
        habana.connect(patch)
        vllm_gaudi.install(patch)
        vllm_gaudi_methods.install(patch)
        patch.setenv("PT_HPU_LAZY_MODE", "1")
        patch.setenv(settings.BACKEND, "hpu")
        patch.setattr(
            startup, "platform_on", lambda device, _, eager: runners.platform_on(device, "hpu", eager)
        )
        patch.setattr(runners.Gaudi, "stands_for", lambda _: True)
        yield patch


def engine_options(case):
    options = dict(dtype="bfloat16", tensor_parallel_size=case.tp_size, data_parallel_size=case.dp_size)
    options |= dict(enable_expert_parallel=case.has("EP", "EPLB"), max_num_batched_tokens=128, max_num_seqs=8)
    options["additional_config"] = {"plugins": ["moe"]}
    if case.has("EPLB"):
        spare = case.tp_size * case.dp_size
        options["enable_eplb"] = True
        options["eplb_config"] = dict(num_redundant_experts=spare, communicator="torch_gloo", use_async=False)
    if case.has("LoRA"):
        options |= dict(enable_lora=True, max_lora_rank=8, lora_target_modules=["experts"])
        options["enable_mixed_moe_lora_format"] = True
    if case.has("MTP"):
        options["speculative_config"] = dict(method="mtp", num_speculative_tokens=1)
    if case.platform == "Gaudi" and case.format in ("AWQ", "GPTQ"):
        options["quantization"] = f"{case.format.lower()}_hpu"
    return options


class Server:
    def __init__(self, case, path, adapter, patch):
        self.case = case
        self.draft = None
        os.environ["VLLM_RELOAD_MODE"] = "layerwise" if case.has("layerwise reload") else "auto"
        if case.has("offloading"):
            os.environ[settings.RESIDENT] = "0.5"
        self.config = config = config_for(path, **engine_options(case))
        config.device_config.device = torch.device("cpu")
        config.device_config.device_type = "cpu"
        config.model_config.enable_sleep_mode = case.has("sleep")
        with set_current_vllm_config(config):
            if case.platform == "Gaudi":
                patch.setattr(type(current_platform), "device_name", "hpu")
                self._load_as_on_gaudi()
            else:
                self._load_as_a_worker()
        self.runners = [each for model in self.models for each in runners_of(model)]
        assert all(runner._moe_plugin.whole for runner in self.runners), self.model.moe_plugin.report.lines
        if case.has("LoRA"):
            self._activate(adapter)
        if case.has("EPLB"):
            eplb.rearrange(self.runners, EXPERTS, get_ep_group())

    @property
    def models(self):
        return [each for each in (self.model, self.draft) if each is not None]

    def _load_draft(self):
        if self.case.has("MTP"):
            draft_config = self.config.speculative_config.draft_model_config
            self.draft = get_model(vllm_config=self.config, model_config=draft_config)

    def _load_as_on_gaudi(self):
        runner = vllm_gaudi.HPUModelRunner()
        self.model = runner.load_model(get_model_loader(self.config.load_config), self.config)
        self._load_draft()
        runner._maybe_compile(self.draft)

    def _load_as_a_worker(self):
        """In sleep mode, the layers are adopted only after vLLM has wrapped them for LoRA."""

        def load_model(**_):
            self.model = get_model(vllm_config=self.config)
            if self.case.has("LoRA"):
                from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

                embeddings = self.model.embedding_modules
                self.adapters = LRUCacheWorkerLoRAManager(self.config, torch.device("cpu"), embeddings)
                self.adapters.create_lora_manager(self.model, self.config)
            self._load_draft()

        assert patches.apply(["timing in sleep mode"]) is None
        worker = mock.MagicMock(vllm_config=self.config)
        worker.model_runner.load_model = load_model
        worker._external_weight_charges.fallback_bytes = 0
        Worker.load_model(worker)

    def _activate(self, adapter):
        from vllm.lora.layers import LoRAMapping
        from vllm.lora.request import LoRARequest

        request = LoRARequest("one", 1, str(adapter), is_3d_lora_weight=True)
        mapping = [1, 0] * (TOKENS // 2)  # every other token has it
        self.adapters.set_active_adapters({request}, LoRAMapping(mapping, mapping, is_prefill=True))

    def blocks(self):
        found = [layer.mlp for layer in self.model.model.layers]
        if self.draft is not None:
            found.append(self.draft.model.layers[str(LAYERS)].mtp_block.mlp)
        return found

    def check(self, twin, adapted_twin, draft_twin=None):
        """Compare each block with transformers'."""
        parallel = self.config.parallel_config
        torch.manual_seed(3 + parallel.data_parallel_rank)
        x = torch.randn(TOKENS, HIDDEN).bfloat16()
        counts = torch.tensor([TOKENS] * parallel.data_parallel_size, dtype=torch.int32)
        for index, block in enumerate(self.blocks()):
            step = set_forward_context(None, self.config, TOKENS, counts if self.case.has("DP") else None)
            with set_current_vllm_config(self.config), step, torch.no_grad():
                out = block(x.clone())
            is_draft = index == LAYERS
            expected = (
                ((draft_twin or twin) if is_draft else twin).model.layers[index].mlp(x[None].float())[0]
            )
            if adapted_twin and not is_draft:
                expected[::2] = adapted_twin.model.layers[index].mlp(x[None].float())[0, ::2]
            rounds = self.case.format == "FP8" and (self.case.has("DP") or self.case.platform == "Gaudi")
            errors = row_errors(out, expected)
            assert errors.max() <= tolerance(out.dtype, rounds), f"layer {index}: {errors}"
        if self.case.format == "FP8" and self.case.has("DP") and not self.case.has("LoRA"):
            assert current_platform.fp8_dtype() in Communicator.sent, Communicator.sent

    def sleep_and_wake(self):
        if self.case.platform == "Gaudi":  # which moves the model to the CPU and back
            for model in self.models:
                model._apply(torch.Tensor.clone)._apply(torch.Tensor.clone)
            return
        sleeper = workers.Sleeper(self.model, self.config)
        sleeper.sleep()
        sleeper.wake_up()

    def update(self, path, twin):
        """Returns whether the draft is updated too."""
        kind = self.case.update
        if kind in ("direct reload", "layerwise reload"):
            workers.reloaded(self.model, self.config, path, self.draft)
            return True
        if kind == "planned update":
            tensors = twin.state_dict() if path.is_file() else load_file(path / "model.safetensors")
            workers.updated_by_plan(self.model, self.config, tensors)
        else:
            workers.reloaded_from(
                self.model, self.config, self._kernel_tensors(path), is_checkpoint_format=False
            )
        return False

    def _kernel_tensors(self, path):
        """Load the new checkpoint as a second server would, and take its parameters."""
        config = config_for(path, **engine_options(self.case))
        config.device_config = dataclasses.replace(self.config.device_config)
        config.device_config.device = torch.device("cpu")
        config.device_config.device_type = "cpu"
        with set_current_vllm_config(config):
            other = get_model(vllm_config=config)
        if self.case.has("EPLB"):
            eplb.rearrange(runners_of(other), EXPERTS, get_ep_group())
        return [(name, each.data) for name, each in other.named_parameters()]
