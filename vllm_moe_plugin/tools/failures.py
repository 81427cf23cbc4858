"""In a child process: turn a failure to build a model into a message that names its cause."""

import contextlib
import copy
import json
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from transformers import PretrainedConfig
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.linear import LinearBase

from ..ops.checks import Unsupported
from ..settings import PluginError
from .config import Config, read_config
from .question import Question
from .weightless import ImportFailed

REFUSALS = ValueError, NotImplementedError, AssertionError, Unsupported, PluginError
NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")  # as JSON writes one
MOST_CHARACTERS = 400  # of vLLM's own words

Attempt = Callable[[Question], object]


class Suspect(NamedTuple):
    """A suspect is a value in a config that may be why vLLM fails: a null, or a number in quotes."""

    keys: tuple[str, ...]
    value: str | None

    def __str__(self) -> str:
        return f"{'.'.join(self.keys)} = {json.dumps(self.value)}"


def why_not(error: Exception, question: Question, attempt: Attempt) -> ValueError:
    """Return the error for the user. `attempt` builds the model again, to see whether a change helps."""
    refusal = f"vLLM would not start {question.name} on {question.device}"
    if isinstance(error, AttributeError) and isinstance(error.obj, PretrainedConfig):
        return ValueError(
            f"the config of {question.name} has no {error.name}, which vLLM needs; use the published config"
        )
    if isinstance(error, ModuleNotFoundError):
        return ValueError(f"building {question.name} needs the Python package {error.name}; install it")
    matrix = _matrix_with_no_kernel(error)
    if matrix:
        return ValueError(
            f"{refusal}: the checkpoint quantises dense matrices too, such as {matrix}, and vLLM has no "
            "kernel for their format on this card. The plugin runs only the experts. Use a checkpoint that "
            f"quantises only those, or another format, such as GGUF. vLLM says: {_words_of(error, question)}"
        )
    culprits = _culprits(question, attempt, nulls_too=not isinstance(error, REFUSALS))
    if culprits:
        return ValueError(
            f"the config of {question.name} has {' and '.join(map(str, culprits))}, on which vLLM fails; "
            "give the published config's value, with no quotes round a number"
        )
    if isinstance(error, REFUSALS):
        return ValueError(f"{refusal}: {_words_of(error, question)}")
    file = Path(traceback.extract_tb(error.__traceback__)[-1].filename).name
    return ValueError(
        f"vLLM fails to build {question.name} ({type(error).__name__}: {_words_of(error, question)}, in "
        f"{file}). Check the options, and compare its config with the published one. If both are right, it "
        "may need a real card, and the server's log will say what the plugin did"
    )


def _words_of(error: Exception, question: Question) -> str:
    """Return what an error says, on one line. A bare assertion says its own source."""
    said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    said = " ".join(said.replace(str(Path.cwd()), question.name).split())
    return said[:MOST_CHARACTERS] or str(traceback.extract_tb(error.__traceback__)[-1].line)


def _matrix_with_no_kernel(error: Exception) -> str:
    """Return the name of the dense layer for which vLLM was choosing a kernel, if that is what failed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not isinstance(error, ValueError) or frames[-1].f_globals is not vars(linear_kernels):
        return ""
    layers = [frame.f_locals.get("self") for frame in frames]
    return next((each.prefix for each in layers if isinstance(each, LinearBase)), "")


def _culprits(question: Question, attempt: Attempt, nulls_too: bool) -> list[Suspect]:
    """Return the values without which the model builds. Many nulls are harmless, so each is tried."""
    try:
        config = read_config(question.model)
    except (OSError, ValueError):
        return []

    def builds_with_mended(suspects: Sequence[Suspect]) -> bool:
        with contextlib.suppress(Exception, ImportFailed):
            attempt(question._replace(config=_mended(config, suspects)))
            return True
        return False

    needed = [each for each in _suspects(config) if nulls_too or each.value is not None]
    if not (needed and builds_with_mended(needed)):
        return []
    for suspect in list(needed):
        others = [each for each in needed if each != suspect]
        if others and builds_with_mended(others):
            needed = others
    return needed


def _suspects(config: Config, keys: tuple[str, ...] = ()) -> Iterator[Suspect]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _suspects(value, (*keys, key))
        elif value is None:
            yield Suspect((*keys, key), None)
        elif isinstance(value, str) and NUMBER.fullmatch(value):
            yield Suspect((*keys, key), value)


def _mended(config: Config, suspects: Sequence[Suspect]) -> Config:
    """Return a copy of a config with these nulls dropped, and these numbers unquoted."""
    config = copy.deepcopy(config)
    for suspect in suspects:
        *outer_keys, key = suspect.keys
        holder = config
        for outer in outer_keys:
            holder = holder[outer]
        if suspect.value is None:
            del holder[key]
        else:
            holder[key] = json.loads(suspect.value)
    return config
