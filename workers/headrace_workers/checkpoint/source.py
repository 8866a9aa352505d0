"""Where a model's files come from: a folder, or the Hugging Face Hub."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.constants import HF_HUB_OFFLINE
from huggingface_hub.utils.tqdm import disable_progress_bars

from headrace_workers.checkpoint.files import INDEXES, choose_weights, shards_of
from headrace_workers.errors import StartupError

log = logging.getLogger(__name__)

_SMALL_FILES = [
    "*config*.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "tokenizer.model",
    "modules.json",
    "chat_template.*",
    *INDEXES,
]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "coreml/*"]
_DENSE_MODULE = re.compile(r"\d+_Dense/model.safetensors")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Source:
    """Opening fetches the small files. The weights wait until those have been checked."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model, self.revision = model, revision
        path = Path(model).expanduser()
        self.on_hub = not path.exists() and bool(_HUB_ID.fullmatch(model))
        self._reachable = not HF_HUB_OFFLINE
        if self.on_hub:
            with disable_progress_bars():
                self.folder = self._download(_SMALL_FILES)
        elif path.is_dir():
            self.folder = path
            if revision:
                log.warning("--revision has no effect on a folder.")
        elif path.exists():
            choose_weights([path.name] if path.suffix == ".gguf" else ["model.safetensors"], model)
            raise StartupError(f"{model} is a file. Give the folder that holds it and config.json.")
        else:
            raise StartupError(
                f"There is no folder {path.absolute()}, and {model!r} is not a hub id. Give a "
                "model's folder, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if not (self.folder / "config.json").exists():
            choose_weights(self.file_names, model)
            raise StartupError(f"{model} has no config.json. Copy it from the original model.")

    @property
    def makes_embeddings(self) -> bool:
        return (self.folder / "modules.json").exists()  # which sentence-transformers writes

    @cached_property
    def file_names(self) -> list[str]:
        if self.on_hub and self._reachable:
            try:
                with self._explaining_the_hub():
                    return HfApi().list_repo_files(self.model, revision=self.revision)
            except _Unreachable as error:
                log.warning("%s Using the files that were downloaded before.", error)
                self._reachable = False
        return [path.name for path in self.folder.iterdir()]

    @property
    def weight_names(self) -> list[str]:
        names = choose_weights(self.file_names, self.model)
        return shards_of(self.folder / names[0]) if names[0] in INDEXES else names

    def fetch_weights(self) -> None:
        """The hub's own library shows the progress, and resumes what was interrupted."""
        if self.on_hub and self._reachable:
            names = self.weight_names + [n for n in self.file_names if _DENSE_MODULE.fullmatch(n)]
            self.revision = self.folder.name  # the commit, lest the branch move meanwhile
            if not all((self.folder / name).exists() for name in names):
                self._download(names)

    def remote_headers(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor in a safetensors file, from its first bytes alone."""
        with self._explaining_the_hub():
            header = HfApi().parse_safetensors_file_metadata(
                self.model, name, revision=self.revision
            )
        return {key: (info.dtype, tuple(info.shape)) for key, info in header.tensors.items()}

    def _download(self, patterns: list[str]) -> Path:
        with self._explaining_the_hub():
            return Path(
                snapshot_download(
                    self.model,
                    revision=self.revision,
                    allow_patterns=patterns,
                    ignore_patterns=_OTHER_RUNTIMES,
                )
            )

    @contextmanager
    def _explaining_the_hub(self) -> Iterator[None]:
        model = self.model
        try:
            yield
        except errors.GatedRepoError as error:
            raise StartupError(
                f"{model} is gated. Accept its terms at https://huggingface.co/{model}, then set "
                "HF_TOKEN to a token of that account."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise StartupError(
                f"{model} has no revision {self.revision!r}. Give one of its branches, tags or "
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
