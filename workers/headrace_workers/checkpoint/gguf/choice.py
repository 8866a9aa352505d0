"""Which of the GGUF files in a folder or a repository make up the model that is wanted."""

import re
from collections.abc import Collection

from headrace_workers.errors import StartupError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Vision projectors, draft heads and importance matrices are GGUF files too.
_NO_MODEL = re.compile(r"mmproj|(^|/)(mtp-|imatrix|\.)|\.imatrix\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?<=[-.])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)(?=[-.])", re.IGNORECASE)


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each."""
    files = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({parts_of(name)[0] for name in files})


def parts_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    split = _PART.search(name)
    if not split or not int(split[2]):
        return [name]
    stem, count = name[: split.start()], split[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def choose_model(names: Collection[str], choice: str | None, where: str) -> list[str]:
    """Its files. `choice` is a file's name, or a piece of it such as Q4_K_M."""
    models = models_among(names)
    if not models:
        raise StartupError(f"{where} has no model in a GGUF file. Leave :{choice} out.")
    chosen = _matching(models, choice) if choice else models
    if len(chosen) == 1:
        return parts_of(chosen[0])
    if chosen:
        finding = f"{len(chosen)} GGUF models" + (f" that match {choice}" if choice else "")
    else:
        finding = f"no GGUF model that matches {choice}"
    listed = "".join(f"\n  {where}:{_label(name, models)}" for name in chosen or models)
    raise StartupError(f"{where} has {finding}. Give one of:{listed}")


def _matching(models: list[str], choice: str) -> list[str]:
    if parts_of(choice)[0] in models:
        return parts_of(choice)[:1]
    piece = re.compile(rf"(?<![^-._/]){re.escape(choice)}(?![^-./])", re.IGNORECASE)
    return [name for name in models if piece.search(name)]


def _label(name: str, models: list[str]) -> str:
    """The shortest way to choose it."""
    found = _TYPE.search(name)
    return found[0] if found and _matching(models, found[0]) == [name] else name
