"""A repository on the Hugging Face Hub, whose files are downloaded as they are needed."""

import errno
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_url, snapshot_download
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT, HF_HUB_OFFLINE
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from headrace_workers.checkpoint.download import fetch_blob
from headrace_workers.errors import StartupError

log = logging.getLogger(__name__)

_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "coreml/*"]
_FILES_AT_ONCE = 8


class Repository:
    """Opening fetches the files that match `patterns`, into `folder`."""

    def __init__(self, name: str, revision: str | None, patterns: list[str]) -> None:
        self.name, self._revision = name, revision
        self._reachable = not HF_HUB_OFFLINE
        with disable_progress_bars():
            self.folder = self._download(patterns)

    @cached_property
    def file_names(self) -> list[str]:
        if self._reachable:
            try:
                with self._explaining_the_hub():
                    return HfApi().list_repo_files(self.name, revision=self._revision)
            except _Unreachable as error:
                log.warning("%s Using the files that were downloaded before.", error)
                self._reachable = False
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]

    def fetch(self, names: list[str]) -> None:
        self._revision = self.folder.name  # the commit, in case the branch moves meanwhile
        missing = [name for name in names if not (self.folder / name).exists()]
        if self._reachable and missing:
            with self._explaining_the_hub(), ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
                list(threads.map(partial(fetch_blob, self.name, self.folder), missing))
            self._download(missing)

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Some bytes of a file, or fewer if it ends among them."""
        url = hf_hub_url(self.name, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with (
            self._explaining_the_hub(),
            http_stream_backoff(
                "GET", url, headers=headers, timeout=HF_HUB_DOWNLOAD_TIMEOUT
            ) as response,
        ):
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise StartupError(
                    f"The hub would not send a part of {name} from {self.name}. Download that "
                    "file, and give its path."
                )
            return bytes(response.read())

    def safetensors_header(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's type and shape. They are in the file's first bytes, which come alone."""
        with self._explaining_the_hub():
            header = HfApi().parse_safetensors_file_metadata(
                self.name, name, revision=self._revision
            )
        return {key: (x.dtype, tuple(x.shape)) for key, x in header.tensors.items()}

    def _download(self, patterns: list[str]) -> Path:
        with self._explaining_the_hub():
            return Path(
                snapshot_download(
                    self.name,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=_OTHER_RUNTIMES,
                )
            )

    @contextmanager
    def _explaining_the_hub(self) -> Iterator[None]:
        model = self.name
        try:
            yield
        except StartupError:
            raise
        except errors.GatedRepoError as error:
            raise StartupError(
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then set "
                "HF_TOKEN to a token of that account."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise StartupError(
                f"{model} has no revision {self._revision!r}. Give one of its branches, tags or "
                "commits."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise StartupError(
                f"{model} is neither a folder here nor a model that the hub will show. Check the "
                "spelling; if the model is private, set HF_TOKEN."
            ) from error
        except Exception as error:  # which HTTP library raises here depends on the hub's version
            if isinstance(error, OSError) and error.errno in (
                errno.ENOSPC,
                errno.EACCES,
                errno.EROFS,
            ):
                raise StartupError(
                    f"Downloading {model} failed: {error}. HF_HOME chooses the folder for "
                    "downloads."
                ) from error
            words = " ".join(str(error.__cause__ or error).split())
            raise _Unreachable(
                f"{model} is not a folder here, and the hub did not give it ({words}). Check the "
                "spelling, the network, HF_TOKEN and HF_HUB_OFFLINE."
            ) from error


class _Unreachable(StartupError):
    pass
