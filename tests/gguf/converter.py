"""llama.cpp's own converter, which writes the files that these tests read."""

import atexit
import functools
import json
import subprocess
import sys
from pathlib import Path

from tests import llama_cpp


class Refused(Exception):
    """The converter failed. The argument is the end of its log."""


@functools.cache
def _process():
    command = [sys.executable, Path(__file__).with_name("converter_process.py"), llama_cpp.source("")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def convert(original, path, *options, splitting=None):
    """Convert the folder `original`, by default to F32, and return the first part.

    `splitting` names the pre-tokenizer of a vocabulary that is no real model's.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    log = path.with_suffix(".log")
    arguments = [original, "--outfile", path, "--outtype", "f32", *options]
    job = dict(arguments=list(map(str, arguments)), log=str(log), splitting=splitting)
    print(json.dumps(job), file=_process().stdin, flush=True)
    if int(_process().stdout.readline()):
        raise Refused(log.read_text()[-3000:])
    return path if path.exists() else min(path.parent.glob(f"{path.stem}-00001-of-*.gguf"))
