import argparse
import os
import platform
import traceback
from typing import TYPE_CHECKING, Any

import torch

from .. import _settings
from .._versions import versions
from .machine import device_name, this_device
from .output import print_json, print_table, progress

if TYPE_CHECKING:
    from .._layers.plan import Device
    from .._layers.record import LayerRecord


def run(options: argparse.Namespace) -> int:
    place = this_device()
    setting = options.backend or _settings.backend().replace("off", "auto")
    if place.type == "cpu" and setting == "triton":
        os.environ["TRITON_INTERPRET"] = "1"  # before the imports below bring Triton in
    from .._layers.plan import device_of, name_of, trial_sizes
    from .layers import Model

    device = device_of(place, setting)
    records = Model(options.model, options).records(device, options.format)
    sizes = options.tokens or [size for part in trial_sizes(place) for size in part]
    layers = [_check(record, place, device, setting, sizes) for record in records]
    passed = not any(trial["fault"] for layer in layers for trial in layer["trials"])
    report = {
        "model": options.model,
        "passed": passed,
        "device": {"name": device_name(place), "kind": name_of(device), "profile": repr(device)},
        "versions": {"python": platform.python_version(), **versions()},
        "layers": layers,
    }
    if options.json:
        print_json(report)
    else:
        for layer in layers:
            header = ("tokens", "kernel", "router error", "experts error", "limit", "")
            title = f"{options.model} on {device_name(place)}: {layer['router']}; {layer['experts']}"
            print_table(title, header, map(_row, layer["trials"]))
        print("passed" if passed else "FAILED: add --json for a complete bug report")
    return 0 if passed else 1


def _check(
    record: "LayerRecord", place: torch.device, device: "Device", setting: str, sizes: list[int]
) -> dict[str, Any]:
    from .._layers.plan import kernel_for, plan
    from .._layers.trial import Trial
    from .explain import record_json, router_text
    from .random_layer import RandomLayer

    decision = plan(record, device, setting)
    if decision.backend is None:
        raise ValueError(f"the layer is left to vLLM: {decision.reason}")
    trials = []
    with progress() as bar, torch.no_grad():
        layer = RandomLayer(record, decision.backend, place)
        trial = Trial(layer, place, device)
        for tokens in bar.track(sizes, description="Checking"):
            found = {"tokens": tokens, **kernel_for(record, device, decision.backend, tokens)}
            try:
                outcome = trial.check(trial.batch(tokens))
                found |= outcome._asdict() | {"fault": outcome.fault}
            except Exception as error:
                found |= {"fault": f"fails with {type(error).__name__}", "traceback": traceback.format_exc()}
            trials.append(found)
    experts = f"{layer.stored} of {record.shape.experts} {record.shape.up_format} experts stored"
    summary = {"backend": decision.backend, "router": router_text(record), "experts": experts}
    return {**summary, "record": record_json(record), "trials": trials}


def _row(trial: dict[str, Any]) -> list[object]:
    figures = [
        f"{trial[key]:.1e}" if key in trial else "" for key in ("routing_error", "experts_error", "tolerance")
    ]
    return [trial["tokens"], trial["kernel"], *figures, trial["fault"] or "ok"]
