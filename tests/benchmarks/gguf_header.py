"""Opening a header with 150,000 tokens and as many merges, beside release 0.2's way.

python -m tests.benchmarks.gguf_header CHECKOUT, where that is a checkout of release 0.2.
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf

from tests.gguf_files import save_gguf, tiny

TIMED = """
import sys, timeit
from vllm_moe_plugin.integrations.gguf.file import GgufFile, Path
print(min(timeit.repeat(lambda: GgufFile(Path(sys.argv[1])), number=1, repeat=3)))
"""


def add_vocabulary(writer):
    logging.disable()  # it would print each value that these replace
    tokens = [f"token{number}" for number in range(150_000)]
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{each} s" for each in tokens])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = save_gguf(tiny("olmoe"), Path(folder, "model.gguf"), extra=add_vocabulary)
        for name, root in (("0.2", sys.argv[1]), ("now", Path(__file__).parents[2])):
            seconds = float(subprocess.check_output([sys.executable, "-c", TIMED, path], cwd=root))
            print(f"{name}: {seconds:.3f} s")
