"""Choose a model, and its draft, among the files of a repository. The rules are llama.cpp's."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
PROJECTOR = "mmproj"
DRAFT = "mtp-"
NOT_A_MODEL = (PROJECTOR, DRAFT, "dflash-", "eagle3-", "dspark-", "imatrix")  # anywhere in a file's name
USUAL_TYPES = ("Q4_K_M", "Q8_0")


def part_names(name: str) -> list[str]:
    """Return the names of all parts of the model that `name` is one of, in order."""
    numbers = PART.search(name)
    if numbers is None:
        return [name]
    count = max(1, int(numbers[2]))
    return [PART.sub(f"-{part + 1:05}-of-{count:05}.gguf", name) for part in range(count)]


def _first_parts(listing: Iterable[str]) -> list[str]:
    return [name for name in listing if name.endswith(".gguf") and part_names(name)[0] == name]


def models_in(listing: Iterable[str]) -> list[str]:
    """Return the first part of each model."""
    return [
        name
        for name in _first_parts(listing)
        if not any(word in PurePosixPath(name).name for word in NOT_A_MODEL)
    ]


def _of_type(names: list[str], file_type: str, separators: str = "-./") -> list[str]:
    """Keep the names that have this type. A type is a whole word of a name, so that F16 is not BF16."""
    word = re.compile(rf"(^|[{separators}]){re.escape(file_type)}[-.]", re.IGNORECASE)
    return [name for name in names if word.search(name)]


def choose_model(listing: Iterable[str], file_type: str = "") -> str | None:
    """Return the first model of that type. With no type, a usual one is preferred."""
    models = models_in(listing)
    if file_type:
        # llama.cpp finds no type after an underscore, as in model_Q8_0.gguf. It is the second choice here.
        candidates = _of_type(models, file_type) + _of_type(models, file_type, "_")
    else:
        candidates = [name for usual in USUAL_TYPES for name in _of_type(models, usual)] + models
    return candidates[0] if candidates else None


def _type_of(name: str) -> str:
    stem = PART.sub("", name).removesuffix(".gguf")
    return re.split(r"[-./]", stem)[-1].upper()


def _bits_of(name: str) -> int:
    digits = re.search(r"\d+", _type_of(name))
    return int(digits[0]) if digits else 0


def beside(listing: Iterable[str], model: str, word: str) -> list[str]:
    """Return the files with `word` in their names, in the model's folder or above it.

    The best is first: the nearest folder, then the model's own type, then the nearest number of bits.
    """
    folders = list(PurePosixPath(model).parents)

    def distance(name: str) -> tuple[int, bool, int]:
        levels_up = folders.index(PurePosixPath(name).parent)
        return levels_up, _type_of(name) != _type_of(model), abs(_bits_of(name) - _bits_of(model))

    paths = map(PurePosixPath, _first_parts(listing))
    return sorted((str(path) for path in paths if word in path.name and path.parent in folders), key=distance)
