"""Submitting a batch, and waiting for its end."""

import io
import json
from collections.abc import Iterable
from typing import Any

from harness.cluster import Gateway, wait_for

ENDED = ("completed", "failed", "expired", "cancelled")


def jsonl(bodies: Iterable[object], url: str = "/v1/completions") -> bytes:
    lines = (
        {"custom_id": str(i), "method": "POST", "url": url, "body": b} for i, b in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def submit(gateway: Gateway, content: bytes, url: str = "/v1/completions") -> str:
    upload = {"file": io.BytesIO(content)}  # httpx sends one large bytes in worse than linear time
    file = gateway.http.post(
        "/v1/files", data={"purpose": "batch"}, files=upload
    ).raise_for_status()
    wanted = {"input_file_id": file.json()["id"], "endpoint": url, "completion_window": "24h"}
    return gateway.http.post("/v1/batches", json=wanted).raise_for_status().json()["id"]


def ended(gateway: Gateway, batch: str, timeout_s: float = 300) -> dict[str, Any]:
    def shown() -> dict[str, Any] | None:
        body = gateway.http.get(f"/v1/batches/{batch}").json()
        return body if body.get("status") in ENDED else None

    return wait_for(shown, timeout_s)
