"""What the tests of `explain` share."""

import functools
import shlex

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

# Qwen3-30B-A3B, whose published counts are 30.5 billion in all.
QWEN = dict(num_hidden_layers=48, head_dim=128, max_position_embeddings=40960)
QWEN_EXPERTS = 48 * 128 * 3 * 2048 * 768 * 2
QWEN_OTHERS = 2 * 1_541_093_376


def layer_of(report):
    (layer,) = report["layers"]
    return layer


@functools.cache
def vllms_parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


def served_with(report):
    """Return the options of a report's command, as `vllm serve` reads them."""
    words = shlex.split(report["command"])
    return vllms_parser().parse_args(words[words.index("serve") :])
