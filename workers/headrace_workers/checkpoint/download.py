"""Downloads into the hub's cache that go on from where they were interrupted.

The hub's library starts a file again in each process, and a killed one leaves its part behind.
"""

import hashlib
import re
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from headrace_workers.errors import StartupError


def fetch_blob(model: str, snapshot: Path, name: str) -> None:
    """Puts a file's content where the library looks for it, which then only has to link it."""
    url = hf_hub_url(model, name, revision=snapshot.name)
    metadata = get_hf_file_metadata(url)
    digest, size = metadata.etag or "", metadata.size or 0
    # Only a large file's etag is its SHA-256, and only Xet serves the very largest.
    if not re.fullmatch(r"[0-9a-f]{64}", digest) or not 0 < size <= MAX_HTTP_DOWNLOAD_SIZE:
        return

    if not are_symlinks_supported(snapshot):  # the library would copy the blob, and keep both
        return

    repository = snapshot.parents[1]
    blob = repository / "blobs" / digest
    lock = repository.parent / ".locks" / repository.name / f"{digest}.lock"  # the library's own
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        for abandoned in blob.parent.glob(f"{digest}*.incomplete"):
            abandoned.unlink()
        partial = blob.with_suffix(".partial")
        with partial.open("a+b") as file:
            if file.tell() < size:
                http_get(
                    url,
                    file,
                    resume_size=file.tell(),
                    headers=build_hf_headers(),
                    expected_size=size,
                    displayed_filename=name,
                )
            file.seek(0)
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != digest:
            partial.unlink()
            raise StartupError(
                f"The download of {name} from {model} has the SHA-256 {found}, and the hub lists "
                f"{digest}. It was deleted. Start again, to download it anew."
            )
        partial.rename(blob)
