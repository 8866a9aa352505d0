"""Reading a checkpoint's JSON and text files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from headrace_workers.errors import StartupError

LFS_POINTER = "version https://git-lfs"


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing. Copy it from the original model.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error

    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise StartupError(
            f"{path} is not valid {error.encoding.upper()}: {error.reason} at byte {error.start}. "
            "Save it as UTF-8."
        ) from error

    if text.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    return text


def lfs_pointer_error(path: Path) -> StartupError:
    return StartupError(
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
    )


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Correct it, or copy it again from the original model."
        ) from error

    if not isinstance(value, dict):
        raise StartupError(
            f"{path} should hold a JSON object, but holds {json.dumps(value)[:40]}. "
            "Copy it again from the original model."
        )
    return value
