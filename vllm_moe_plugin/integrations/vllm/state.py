"""What the plugin keeps with a loaded model, and what it does when that model's weights change."""

from collections import Counter

import torch
from vllm.model_executor.utils import is_weights_pre_processed
from vllm.v1.worker.worker_base import WorkerBase

from ...ops.offload import Pool
from ...versions import versions
from .loading import owning
from .loading.checkpoint import compare
from .report import Report

NAME = "moe_plugin"


class ModelState(torch.nn.Module):
    """A child of the model, with no tensors. From 0.34, vLLM calls its hook at the end of every update."""

    def __init__(self, model: torch.nn.Module, pool: Pool | None) -> None:
        super().__init__()
        self.pool = pool
        self.report: Report | None = None  # until its layers are adopted
        self.layers = compare.layers_of(model)
        self._derive = owning.deriving(model)

    @torch.no_grad()
    def process_weights_after_loading(self) -> None:
        """Bring what is derived from the weights up to date, and compare them with what was sent."""
        self._derive()
        if self.pool is not None:
            self.pool.clear()
        if is_weights_pre_processed():  # they came in the kernels' own layout, past the loaders
            for layer in self.layers:
                if layer.watch is not None:
                    layer.watch.forget()
        compare.compare(self.layers)


def attach(model: torch.nn.Module, pool: Pool | None = None) -> ModelState:
    """Return the model's state, which is made the first time."""
    if NAME not in model._modules:
        model.add_module(NAME, ModelState(model, pool))
    return model.get_submodule(NAME)  # type: ignore[return-value]


def state_of(model: torch.nn.Module) -> ModelState | None:
    """Find the state of a model that may have been wrapped since, as on Gaudi."""
    return next((each for each in model.modules() if isinstance(each, ModelState)), None)


def draft_model_of(worker: WorkerBase) -> torch.nn.Module | None:
    return worker.get_draft_model() if hasattr(worker, "get_draft_model") else None


def states_of(worker: WorkerBase) -> list[ModelState]:
    """Return the states of a worker's target and its draft, as far as it has them."""
    models = [model for model in (worker.get_model(), draft_model_of(worker)) if model is not None]
    return [state for state in map(state_of, models) if state is not None]


def worker_report(worker: WorkerBase) -> dict[str, object]:
    """Report on one worker's layers. docs/metrics.md describes the result."""
    found: dict[str, object] = {
        "engine": worker.parallel_config.data_parallel_index,
        "rank": worker.rank,
        "version": versions().get("vllm-moe-plugin", ""),
        "layers": {},
        "draft_layers": {},
        "upstream": [],
        "time_ratios": {},
        "check_seconds": 0.0,
        "not_compared": [],
        "offload": None,
    }
    state = state_of(worker.get_model())
    if state and state.report:
        found |= state.report.figures()
        reasons = Counter(layer.not_compared for layer in state.layers if layer.not_compared)
        found["not_compared"] = [dict(reason=reason, layers=count) for reason, count in reasons.items()]
    if state and state.pool:
        found["offload"] = {
            "resident": state.pool.entries / state.pool.total,
            **state.pool.counts()._asdict(),
        }
    draft = draft_model_of(worker)
    draft_state = None if draft is None else state_of(draft)
    if draft_state and draft_state.report:
        found["draft_layers"] = draft_state.report.figures()["layers"]
    return found
