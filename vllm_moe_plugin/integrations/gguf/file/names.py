"""The names that `vllm serve` takes for a GGUF model."""

import re
from pathlib import Path

from ....settings import printable
from .choice import choose_model, models_in
from .header import MAGIC
from .hub import HubOptions, Repository
from .parts import GgufFile
from .places import Folder, Place

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
WITH_TYPE = re.compile(r"(?P<place>.+):(?P<type>[\w.+-]+)")
IN_A_REPOSITORY = re.compile(rf"(?P<place>{REPOSITORY})/(?P<file>.+\.gguf)")
MOST_LISTED = 12


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _is_place(name: str) -> bool:
    return _is_folder(name) or re.fullmatch(REPOSITORY, name) is not None


def is_gguf_name(name: str) -> bool:
    """Say whether a name can only mean a GGUF file. A bare FOLDER or OWNER/REPO may hold any format."""
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    if path.suffix == ".gguf":
        return True
    if path.is_file():
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    typed = WITH_TYPE.fullmatch(name)
    return typed is not None and _is_place(typed["place"])


def opened(name: str | Path, options: HubOptions = HubOptions()) -> GgufFile:  # noqa: B008
    """Open the model that a name stands for, and read only the headers of its parts.

    The name is a path, `FOLDER[:TYPE]`, `OWNER/REPO[:TYPE]` or `OWNER/REPO/FILE.gguf`. Nothing is downloaded,
    and no vLLM is imported. Raises ValueError.
    """
    name = str(name)
    path = Path(name).expanduser()
    if not path.exists():
        typed = WITH_TYPE.fullmatch(name)
        if typed and path.suffix != ".gguf" and _is_place(typed["place"]):
            return _chosen(typed["place"], typed["type"], options)
        inside = IN_A_REPOSITORY.fullmatch(name)
        if inside and not path.parent.is_dir():
            return GgufFile(Repository(inside["place"], options), inside["file"])
    if not is_gguf_name(name) and not path.is_file() and _is_place(name):
        return _chosen(name, "", options)
    return GgufFile(Folder(path.parent), path.name)


def _chosen(where: str, file_type: str, options: HubOptions) -> GgufFile:
    place: Place = Folder(Path(where)) if _is_folder(where) else Repository(where, options)
    listing = place.listing()
    chosen = choose_model(listing, file_type)
    if chosen is not None:
        return GgufFile(place, chosen)
    models = models_in(listing)
    if not models:
        raise ValueError(f"{where} has no GGUF model; check the name")
    shown = ", ".join(models[:MOST_LISTED]) + (", ..." if len(models) > MOST_LISTED else "")
    raise ValueError(
        printable(f"{where} has no GGUF file of type {file_type}; give the type in one of its names: {shown}")
    )
