"""Jobs as Redis holds them. What several jobs of a request share is stored once, as a part."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from headrace_queue import keys
from headrace_queue.jobs import Job

_SHARABLE_FIELDS = ("prompt", "settings")
_SMALLEST_PART_BYTES = 512  # a smaller value costs less to copy than to fetch

_encode = msgspec.msgpack.Encoder().encode
_decode_job = msgspec.msgpack.Decoder(Job).decode
_decode_fields = msgspec.msgpack.Decoder(dict[str, Raw]).decode


@dataclass(frozen=True, eq=False)
class Part:
    key: str
    packed: bytes


class _References(Struct):
    parts: dict[str, str] = {}  # for each field that the payload leaves out, its part's key


_decode_references = msgspec.msgpack.Decoder(_References).decode


def shared_parts(model: str, jobs: Sequence[Job]) -> list[dict[str, Part]]:
    """For each job, the fields whose values are large, and the very objects that others have."""
    found: list[dict[str, Part]] = [{} for _ in jobs]
    if len(jobs) == 1:
        return found
    for field in _SHARABLE_FIELDS:
        uses = Counter(id(getattr(job, field)) for job in jobs)
        parts: dict[int, Part] = {}
        for job, its_parts in zip(jobs, found, strict=True):
            value = getattr(job, field)
            if uses[id(value)] == 1:
                continue
            if id(value) not in parts:
                key = keys.part(model, job.gateway, f"{job.id}:{field}")
                parts[id(value)] = Part(key, _encode(value))
            if len(parts[id(value)].packed) >= _SMALLEST_PART_BYTES:
                its_parts[field] = parts[id(value)]
    return found


def pack(job: Job, parts: Mapping[str, Part]) -> bytes:
    if not parts:
        return _encode(job)
    own = {name: value for name, value in msgspec.structs.asdict(job).items() if name not in parts}
    return _encode(own | {"parts": {field: part.key for field, part in parts.items()}})


def references(payload: bytes) -> dict[str, str]:
    return _decode_references(payload).parts


def unpack(payload: bytes, parts: Mapping[str, bytes]) -> Job:
    """`parts` holds what Redis has for each of the payload's references, by field."""
    if not parts:
        return _decode_job(payload)
    shared = {field: Raw(packed) for field, packed in parts.items()}
    return _decode_job(_encode(_decode_fields(payload) | shared))
