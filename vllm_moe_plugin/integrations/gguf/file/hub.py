"""A repository on the Hugging Face hub. Until a file is downloaded, only what is asked for is fetched."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, http_stream_backoff

from ....settings import logger, printable
from .places import Bytes, ByteSource, MappedFile

FIRST_FETCH = 1 << 18  # holds the header of any part but the first, which has the vocabulary
PARTIAL_CONTENT = 206


class HubOptions(NamedTuple):
    """The values of vLLM's `--revision`, `--download-dir`, `--hf-token` and `--ignore-patterns`."""

    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = None
    ignore_patterns: list[str] | str | None = None


class RemoteFile:
    """A file that is read by ranges of bytes."""

    def __init__(self, path: Path, url: str, size: int, token: str | bool | None) -> None:
        self.path = path
        self.size = size
        self._url = url
        self._headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        self._head = bytearray()

    def head(self, count: int) -> Bytes:
        """Return at least the file's first `count` bytes.

        A header does not say its length, so each fetch doubles what is held.
        """
        held = len(self._head)
        if count > held:
            self._head += self.read(held, min(self.size, max(count, 2 * held, FIRST_FETCH)))
        return self._head

    def read(self, start: int, stop: int) -> Bytes:
        """Fetch that range of the file's bytes."""
        headers = self._headers | {"Range": f"bytes={start}-{stop - 1}"}
        received = bytearray()
        with http_stream_backoff("GET", self._url, headers=headers) as reply:
            hub.utils.hf_raise_for_status(reply)
            # A mirror may ignore the range, and send the whole file.
            first = start if reply.status_code == PARTIAL_CONTENT else 0
            for chunk in reply.iter_bytes():
                received += chunk
                if first + len(received) >= stop:
                    return received[start - first : stop - first]
        raise OSError(printable(f"the hub sent only {len(received):,} bytes of {self.path}; try again"))


class Repository:
    """One commit of a repository. If the hub cannot list it, its files in the cache stand for it."""

    def __init__(self, name: str, options: HubOptions) -> None:
        self.path = Path(name)
        self._name = name
        self._options = options
        try:
            self._commit, self._sizes = self._on_the_hub()
        except Exception as error:  # no network, offline mode and a refusal have no common class
            self._commit, self._sizes = self._in_the_cache(error)

    def _on_the_hub(self) -> tuple[str, dict[str, int]]:
        about = hub.model_info(
            self._name,
            revision=self._options.revision,
            token=self._options.token,
            files_metadata=True,
            timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        return str(about.sha), {each.rfilename: each.size or 0 for each in about.siblings or ()}

    def _in_the_cache(self, hub_error: Exception) -> tuple[str, dict[str, int]]:
        try:
            snapshot = self._snapshot([], local_files_only=True)
        except LocalEntryNotFoundError:
            raise ValueError(
                f"{self._name} is not in the cache, and the hub does not list it ({hub_error}); "
                "check the name, the network and HF_TOKEN"
            ) from hub_error
        if not hub.constants.HF_HUB_OFFLINE:
            logger.warning("moe plugin: using the cached files of %s (%s)", self._name, hub_error)
        files = sorted(each for each in snapshot.rglob("*.gguf") if each.is_file())
        return snapshot.name, {each.relative_to(snapshot).as_posix(): each.stat().st_size for each in files}

    def _snapshot(self, names: Sequence[str], local_files_only: bool = False) -> Path:
        folder = hub.snapshot_download(
            self._name,
            revision=self._options.revision,
            cache_dir=self._options.cache_dir,
            token=self._options.token,
            allow_patterns=[glob.escape(name) for name in names],
            local_files_only=local_files_only,
        )
        return Path(folder)

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self._name, name, self._options.cache_dir, self._commit)
        return Path(found) if isinstance(found, str) else None

    def listing(self) -> list[str]:
        return list(filter_repo_objects(self._sizes, ignore_patterns=self._options.ignore_patterns))

    def source(self, name: str) -> ByteSource | None:
        if name not in self._sizes:
            return None
        if cached := self._cached(name):
            return MappedFile(cached)
        url = hub.hf_hub_url(self._name, name, revision=self._commit)
        return RemoteFile(self.path / name, url, self._sizes[name], self._options.token)

    def download(self, names: Sequence[str]) -> None:
        # By the revision's name and not the commit, so that the cache learns the name for offline use.
        if not all(map(self._cached, names)):
            self._commit = self._snapshot(names).name
