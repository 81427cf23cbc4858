"""Runs llama.cpp's converter once for each line of input. It needs a process of its own, for its `gguf`.

The argument is the converter's folder. A line is a JSON object with the converter's `arguments`, a `log` to
write, and `splitting`. The reply is a line with the exit status.
"""

import importlib
import json
import os
import sys
import traceback

sys.path.insert(0, sys.argv[1])

import conversion
import convert_hf_to_gguf


def convert(arguments, splitting):
    if splitting:
        # The converter knows a tokenizer by a hash of its ids, and so knows no tiny one.
        conversion.base.TextModel.get_vocab_base_pre = lambda *_: splitting
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()


def in_a_fork(job):
    """The converter keeps its options in its classes, so each job needs a fresh copy of them."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with open(job["log"], "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        convert(job["arguments"], job["splitting"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    for slow in (
        "torch._dynamo",
        "transformers.modeling_utils",
        "transformers.models.auto.tokenization_auto",
    ):
        importlib.import_module(slow)  # once, and not in every fork
    for line in sys.stdin:
        print(in_a_fork(json.loads(line)), flush=True)
