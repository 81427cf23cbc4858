"""`vllm-moe check`: run a model's block with random weights on this device, against the reference."""

import argparse
import os
import sys
import traceback
from typing import TYPE_CHECKING, Any

from ... import settings
from ...versions import versions
from ..machine import device_name, this_device
from ..output import print_json, print_table, progress

if TYPE_CHECKING:
    from ...plan.record import LayerRecord
    from ...runners import Platform


def run(options: argparse.Namespace) -> int:
    """Check each kind of layer in the model, print the report, and return the exit status."""
    device = this_device()
    setting = options.backend or settings.backend().replace("off", "auto")
    if device.type == "cpu" and setting == "triton":
        os.environ["TRITON_INTERPRET"] = "1"  # before the imports below bring Triton in
    from ...runners import platform_on
    from ..layers import Model

    platform = platform_on(device, setting, eager=device.type == "cpu")
    records = Model(options.model, options).records(platform, options.format)
    layers = [_check(record, platform, platform.choose_backend(setting), options) for record in records]
    passed = not any(trial["fault"] for layer in layers for trial in layer["trials"])
    report = {
        "model": options.model,
        "passed": passed,
        "device": {
            "name": device_name(device),
            "kind": platform.profile.name,
            "profile": repr(platform.profile),
        },
        "versions": {"python": sys.version.split()[0], **versions()},
        "layers": layers,
    }
    if options.json:
        print_json(report)
    else:
        for layer in layers:
            header = ("tokens", "kernel", "router error", "experts error", "limit", "")
            title = f"{options.model} on {device_name(device)}: {layer['router']}; {layer['experts']}"
            print_table(title, header, map(_row, layer["trials"]))
        print("passed" if passed else "FAILED: add --json for a complete bug report")
    return 0 if passed else 1


def _check(
    record: "LayerRecord", platform: "Platform", backend: str, options: argparse.Namespace
) -> dict[str, Any]:
    """Check one kind of layer at each token count, and return that part of the report."""
    from ...plan.adapters import uncut_adapter_fault
    from ..explain.plans import kernel_json, record_json, router_text
    from .harness import Harness

    try:
        harness = Harness(record, platform, backend)
    except RuntimeError as error:  # torch's, for memory that it cannot get
        raise MemoryError(f"the layer cannot be built ({error}); check one rank's share with --tp") from error
    decision = harness.plan
    sizes = options.tokens or [
        size for first, span in decision.ranges() for size in platform.trial_sizes(first, span.last)
    ]
    trials = []
    with progress() as bar:
        for tokens in bar.track(sizes, description="Checking"):
            found = kernel_json(decision, tokens)
            try:
                outcome = harness.check(tokens)
                found |= outcome._asdict() | {"fault": outcome.fault}
                if options.lora and tokens == sizes[0] and not outcome.fault:
                    with harness.trying():
                        found["fault"] = uncut_adapter_fault(harness.trial(decision.at(tokens).kernels[0]))
            except Exception as error:
                found |= {"fault": f"fails with {type(error).__name__}", "traceback": traceback.format_exc()}
            trials.append(found)
    return {
        "backend": decision.backend,
        "router": router_text(record),
        "experts": f"{harness.layer.stored} of {record.shape.experts} {record.shape.formats} experts stored",
        "record": record_json(record),
        "trials": trials,
    }


def _row(trial: dict[str, Any]) -> list[object]:
    figures = [
        f"{trial[key]:.1e}" if key in trial else "" for key in ("routing_error", "experts_error", "tolerance")
    ]
    return [trial["tokens"], trial["kernel"], *figures, trial["fault"] or "ok"]
