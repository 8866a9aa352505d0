"""Which of a model's files hold its weights. Importing this does not import torch."""

from collections.abc import Collection
from pathlib import Path

from headrace_workers.checkpoint.config import Config
from headrace_workers.errors import StartupError
from headrace_workers.jsonfile import LFS_POINTER, lfs_pointer_error

INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")

# Files that lie beside weights and end as they do.
_NOT_WEIGHTS = ("expected", "adapter_model", "training_args", "optimizer", "scheduler", "rng_state")


def find_weights(names: Collection[str]) -> list[str]:
    """From a model's file names: its weights, or else the one index that lists them, if any."""
    for suffixes, usual, index in (
        ((".safetensors",), "model.safetensors", INDEXES[0]),
        ((".bin", ".pt", ".pth"), "pytorch_model.bin", INDEXES[1]),
    ):
        if usual in names:
            return [usual]
        found = sorted(
            name
            for name in names
            if name.endswith(suffixes)
            and "/" not in name
            and not name.startswith((*_NOT_WEIGHTS, "."))
        )
        if found:
            return [index] if index in names else found
    return [index for index in INDEXES if index in names][:1]


def choose_weights(names: Collection[str], where: str) -> list[str]:
    """The same, but there must be some."""
    if found := find_weights(names):
        return found
    if "adapter_config.json" in names:
        raise StartupError(
            f"{where} holds a LoRA adapter, not a whole model. Serve its base model, with "
            f"--lora NAME={where}."
        )
    raise StartupError(
        f"{where} has no weights: no .safetensors, .bin or .gguf model is among "
        f"{', '.join(sorted(names)[:12]) or 'its files'}. Give the folder or hub id of a whole "
        "model."
    )


def shards_of(index: Path) -> list[str]:
    config = Config.read(index)
    shards: list[str] = sorted(set(config.get(dict[str, str], "weight_map", default={}).values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise config.error('"weight_map" does not list files of this folder')
    return shards


def weight_files(folder: Path) -> list[Path]:
    names = choose_weights([path.name for path in folder.iterdir()], str(folder))
    if names[0] in INDEXES:
        names = shards_of(folder / names[0])
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise StartupError(
            f"{folder} is missing {len(missing)} of its {len(names)} weight files: "
            f"{', '.join(missing)}. Download them again."
        )
    return [folder / name for name in names]


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    if start == LFS_POINTER.encode():
        raise lfs_pointer_error(path)
