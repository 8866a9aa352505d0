"""From what a user typed as the model to its checkpoint."""

import logging
import re
from pathlib import Path

from headrace_workers.checkpoint.files import choose_weights
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.hub import HubCheckpoint
from headrace_workers.errors import StartupError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def open_checkpoint(model: str, revision: str | None = None) -> FolderCheckpoint:
    """Fetches the small files of a model on the hub, but not its weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            log.warning("--revision has no effect on a folder.")
        checkpoint = FolderCheckpoint(path, model)
    elif path.exists():
        if path.suffix == ".gguf":
            choose_weights([path.name], model)  # which says what to use instead
        raise StartupError(f"{model} is a file. Give the folder that holds it and config.json.")
    elif _HUB_ID.fullmatch(model):
        checkpoint = HubCheckpoint(model, revision)
    else:
        raise StartupError(
            f"There is no folder {path.absolute()}, and {model!r} is not a hub id. Give a "
            "model's folder, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if not (checkpoint.folder / "config.json").exists():
        choose_weights(checkpoint.file_names, model)  # GGUF and adapters get their own messages
        raise StartupError(f"{model} has no config.json. Copy it from the original model.")
    return checkpoint
