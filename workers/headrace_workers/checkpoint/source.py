"""From what a user typed as the model to its checkpoint."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from headrace_workers.checkpoint.files import choose_weights, find_weights
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.gguf.checkpoint import GgufCheckpoint, HubGgufCheckpoint
from headrace_workers.checkpoint.gguf.choice import choose_model, models_among, parts_of
from headrace_workers.checkpoint.hub import SMALL_FILES, HubCheckpoint
from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.repository import Repository
from headrace_workers.errors import StartupError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Fetches the small files of a model on the hub, but not its weights.

    After a folder or a hub id, a suffix such as `:Q4_K_M` chooses among GGUF files.
    """
    place, choice = _split(model)
    path = Path(place).expanduser()
    if path.exists() and revision:
        log.warning("--revision has no effect on a folder or a file.")
    if path.is_dir():
        checkpoint = FolderCheckpoint(path, place)
        if choice or _is_gguf(checkpoint.file_names):
            return GgufCheckpoint(path, choose_model(checkpoint.file_names, choice, place), model)
    elif path.exists():
        if path.suffix != ".gguf":
            raise StartupError(
                f"{place} is a file. Give the folder that holds it and config.json, or a GGUF file."
            )
        return GgufCheckpoint(path.parent, parts_of(path.name), model)
    elif _HUB_ID.fullmatch(place) and path.suffix != ".gguf":
        repository = Repository(place, revision, [] if choice else SMALL_FILES)
        if choice or _is_gguf(repository.file_names):
            return HubGgufCheckpoint(repository, choose_model(repository.file_names, choice, place))
        checkpoint = HubCheckpoint(repository)
    elif path.suffix == ".gguf":
        raise StartupError(
            f"There is no file {path.absolute()}. For one on the hub, give REPOSITORY:{path.name}."
        )
    else:
        raise StartupError(
            f"There is no folder {path.absolute()}, and {model!r} is not a hub id. Give a "
            "model's folder, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if not (checkpoint.folder / "config.json").exists():
        choose_weights(checkpoint.file_names, model)  # an adapter gets its own message
        raise StartupError(f"{model} has no config.json. Copy it from the original model.")
    return checkpoint


def _split(model: str) -> tuple[str, str | None]:
    """A colon may also be part of a path, as after a drive's letter."""
    place, _, choice = model.rpartition(":")
    is_place = len(place) > 1 and (_HUB_ID.fullmatch(place) or Path(place).expanduser().is_dir())
    if is_place and choice[:1].isalnum() and not Path(model).expanduser().exists():
        return place, choice
    return model, None


def _is_gguf(names: Collection[str]) -> bool:
    """A whole model in safetensors comes first. Many have only its config.json beside them."""
    return bool(models_among(names)) and not ("config.json" in names and find_weights(names))
