"""The `vllm-moe` command. Each verb's module is imported only when it runs: torch is slow to load."""

import argparse
import contextlib
import functools
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

from .. import __version__
from ..settings import BACKEND, CHOICES, PluginError, parse_share, printable

MODEL_HELP = "a hub name, a folder, a config file, a .gguf file, or OWNER/REPO:TYPE"
SHAPE_HELP = f"mixtral-8x7b, olmoe, qwen3-30b-a3b, deepseek-v3-tp8, qwen3.5-35b-a3b, or {MODEL_HELP}"
# The module that has each verb's `run`.
VERBS = {
    "demo": "demo",
    "explain": "explain.command",
    "check": "bench.check",
    "bench": "bench.command",
    "survey": "bench.survey",
    "tune": "tune.command",
    "audit": "audit.command",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the verb that the arguments name, and return the exit status."""
    options = parser().parse_args(arguments)
    # Python would import from the current folder in each child, ours or vLLM's, and that may be a model's.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        status = _run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on exit
        return 128 + signal.SIGPIPE
    return status


def _run(options: argparse.Namespace) -> int:
    """Run a verb, and turn an error that the user can act on into one line and exit status 2."""
    try:
        return importlib.import_module(f"{__name__}.{VERBS[options.verb]}").run(options)
    except BrokenPipeError:
        raise
    except (ValueError, OSError, NotImplementedError, PluginError, MemoryError) as error:
        message = " ".join(str(error).split())
    except BrokenExecutor:
        message = "a compiling process was killed; if memory ran out, use fewer cores, as with taskset"
    except ModuleNotFoundError as error:
        message = f"this needs the Python package {error.name}; docs/install.md says which build to install"
    except KeyboardInterrupt:
        return 130
    print(f"vllm-moe {options.verb}: {printable(message)}", file=sys.stderr)
    if options.json:
        print(json.dumps({"error": message}))
    return 2


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def _share(text: str) -> float:
    share = parse_share(text)
    if share is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.5 or 50%")
    return share


def _json_object(text: str) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    example = """\'{"method": "mtp", "num_speculative_tokens": 1}\'"""
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as {example}")


def _add_explains_options(explain: argparse.ArgumentParser) -> None:
    explain.add_argument("model", help=MODEL_HELP)
    explain.add_argument(
        "--device", help="such as MI300X, 'RX 7900 XTX', gfx942, gaudi3 or cpu; default: this one"
    )
    explain.add_argument(
        "--memory", type=_count, metavar="GIB", help="the card's, or the machine's if the two share it"
    )
    explain.add_argument(
        "--host-memory", type=_count, default=0, metavar="GIB", help="free for offloading; default: enough"
    )
    aiter = os.environ.get("VLLM_ROCM_USE_AITER", "").lower() in ("1", "true")
    explain.add_argument("--aiter", action="store_true", default=aiter, help="as with VLLM_ROCM_USE_AITER=1")

    serving = explain.add_argument_group("as for vllm serve")
    serving.add_argument(
        "--max-model-len", type=_count, metavar="TOKENS", help="default: the longest context that fits"
    )
    serving.add_argument(
        "--max-num-seqs", type=_count, metavar="COUNT", help="default: a few on a Radeon, or else vLLM's"
    )
    serving.add_argument(
        "--gpu-memory-utilization",
        type=_share,
        metavar="SHARE",
        help="default: what leaves room for a desktop on a Radeon, or else vLLM's",
    )
    serving.add_argument("--kv-cache-dtype", metavar="TYPE", help="such as fp8")
    serving.add_argument("--speculative-config", type=_json_object, metavar="JSON", help="the draft")
    serving.add_argument("--all2all-backend", metavar="NAME", help="with --dp and --ep")


def parser() -> argparse.ArgumentParser:
    """Build the parser of the command line, with every verb."""
    parser = argparse.ArgumentParser("vllm-moe", description="MoE layers for vLLM on ROCm and Gaudi")
    parser.add_argument("--version", action="version", version=f"vllm-moe {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)

    def verb(name: str, purpose: str) -> argparse.ArgumentParser:
        """Add a verb, with the options that it shares with others."""
        sub = verbs.add_parser(name, help=purpose, description=purpose)
        sub.add_argument("--json", action="store_true", help="print JSON in place of tables")
        if name not in ("demo", "survey"):
            sub.add_argument("--tp", type=_count, default=1, help="tensor-parallel size")
            sub.add_argument("--ep", type=_count, default=1, help="expert-parallel size, in place of --tp")
            sub.add_argument(
                "--dtype", choices=("bf16", "fp16", "fp32"), help="default: as vLLM would choose"
            )
            tokens_help = "show the tiles for these token counts" if name == "explain" else "token counts"
            sub.add_argument("--tokens", type=_count, nargs="+", help=tokens_help)
            sub.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
            many = {"nargs": "+"} if name in ("bench", "audit") else {}
            sub.add_argument("--format", help="weight format, such as fp8_block128 or Q4_K", **many)  # type: ignore[arg-type]
        return sub

    demo = verb("demo", "answer a prompt with a real model, and say what ran where")
    demo.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    demo.add_argument("--prompt", default="What is the capital of France? Answer in one sentence.")

    explain = verb("explain", "say whether a model fits a card, and how to serve it, from its config alone")
    _add_explains_options(explain)

    check = verb("check", "run a model's MoE layer with random weights on this device, against the reference")
    check.add_argument("model", help=SHAPE_HELP)
    for sub in (explain, check):
        sub.add_argument("--dp", type=_count, default=1, help="data-parallel size")
        sub.add_argument("--lora", action="store_true", help="as with --enable-lora")
        sub.add_argument(
            "--eplb",
            type=functools.partial(_count, least=0),
            nargs="?",
            const=0,
            metavar="REDUNDANT",
            help="as with --enable-eplb",
        )

    bench = verb("bench", "time whole MoE blocks beside vLLM's own")
    bench.add_argument("models", nargs="*", metavar="model", help=f"{SHAPE_HELP}; default: the first five")
    bench.add_argument("--plot", metavar="FILE", help="draw the times to this image file")
    bench.add_argument(
        "--rivals", nargs="*", metavar="NAME", help="only these, or none; default: all that are installed"
    )
    bench.add_argument(
        "--resident", type=_share, metavar="SHARE", help="time offloading, with this share on the card"
    )
    bench.add_argument("--candidates", action="store_true", help="also time those that lost the race")
    bench.add_argument("--launches", action="store_true", help="also time each of the winner's launches")

    survey = verb("survey", "check and time a standard set of layers on this device, for a report")
    survey.add_argument("--budget", type=_count, default=600, metavar="SECONDS", help="default: 600")
    survey.add_argument("--plot", metavar="FILE", help="also draw the times to this image file")
    for sub in (explain, check, bench):
        sub.add_argument("--inc", action="store_true", help="on Gaudi, as with QUANT_CONFIG")
    for sub in (check, bench):
        sub.add_argument("--backend", choices=CHOICES[BACKEND][1:-1], help="default: as when serving")

    tune = verb("tune", "search for faster tiles on this card, which serving then uses")
    tune.add_argument("model", help=SHAPE_HELP)
    tune.add_argument("--budget", type=_count, default=300, metavar="SECONDS", help="default: 300")

    audit = verb("audit", "compile the kernels for AMD cards, with no GPU, and check the machine code")
    audit.add_argument("models", nargs="*", metavar="model", help=f"{SHAPE_HELP}; default: the first five")
    audit.add_argument("--device", nargs="+", help="default: all six AMD targets")
    audit.add_argument("--beside-vllm", action="store_true", help="compare the GEMMs' loops with vLLM's")
    audit.add_argument(
        "--all-tiles",
        action="store_true",
        help="every candidate; with --beside-vllm, every tile that vLLM has tuned",
    )
    audit.add_argument(
        "--resident", type=_share, metavar="SHARE", help="compile the kernels for offloaded experts"
    )
    return parser
