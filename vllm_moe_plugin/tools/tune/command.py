"""The command line of `vllm-moe tune`."""

import argparse
import dataclasses
import time

from ...ops.backends.triton.tuning import Entry, read_entries, tuning_path
from ...ops.files import UnusableFile
from ...runners import platform_on
from ..bench.harness import Harness
from ..layers import Model
from ..machine import device_name, this_device
from ..output import print_json, print_table, progress
from .search import TOKENS, racing, screening, tune


def run(options: argparse.Namespace) -> int:
    """Tune each kind of layer in the model, print the best tiles, and return the exit status."""
    device = this_device()
    if device.type != "cuda":
        raise ValueError(
            f"tiles are tuned on a GPU, and this is a {device_name(device)}; run it on the serving card"
        )
    platform = platform_on(device)
    profile = platform.profile
    try:
        read_entries(profile)
    except UnusableFile as error:
        raise ValueError(f"{error}; it is left as it is, so move it away and tune again") from error
    records = {
        record.shape: record for record in Model(options.model, options).records(platform, options.format)
    }

    entries: dict[object, Entry] = {}
    start = time.monotonic()
    interrupted = False
    try:
        with progress() as bar:
            task = bar.add_task("Tuning", total=options.budget)
            for shape, record in records.items():
                race = racing(Harness(record, platform, "triton", timed=True))
                seconds = options.budget / len(records)
                with screening(shape, profile) as screen:
                    for entry in tune(shape, profile, options.tokens or TOKENS, seconds, screen, race):
                        entries[shape, entry.tokens] = entry
                        bar.update(task, completed=time.monotonic() - start)
    except KeyboardInterrupt:
        interrupted = True

    found = sorted(entries.values(), key=lambda entry: entry.tokens)
    if options.json:
        print_json({"file": tuning_path(profile), "entries": [dataclasses.asdict(entry) for entry in found]})
    else:
        header = ("format", "tokens", "tried", "first GEMM", "second GEMM", "default µs", "tuned µs")
        print_table(
            f"Saved in {tuning_path(profile)}. Run it again to search further.", header, map(_row, found)
        )
    return 130 if interrupted else 0


def _row(entry: Entry) -> list[object]:
    if entry.tiles is None:
        return [entry.shape.formats, entry.tokens, len(entry.tried), "default", "default"]
    return [
        entry.shape.formats,
        entry.tokens,
        len(entry.tried),
        *(f"{tile.form} {tile}" for tile in (entry.tiles.up, entry.tiles.down)),
        f"{entry.default_us:.1f}",
        f"{entry.tuned_us:.1f}",
    ]
