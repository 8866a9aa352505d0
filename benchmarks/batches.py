"""A batch's time and the gateway's memory, as its file grows. The engine is the cheap one.

python -m benchmarks.batches
"""

import io
import json
import statistics
import threading
import time
from collections.abc import Iterable
from typing import Any

from benchmarks.cluster import Cluster, Gateway, wait_for
from benchmarks.gateway import resident_bytes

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


def requests(lines: int) -> bytes:
    return jsonl(
        [{"model": "cheap", "prompt": "Hello", "max_tokens": 8, "user": "x" * 3800}] * lines
    )


def measure(content: bytes) -> tuple[float, int]:
    """The seconds from upload to download, and the bytes by which the gateway grew."""
    with Cluster("durable") as cluster:
        cluster.cheap_worker("--step-ms", 2)
        gateway = cluster.gateway()
        gateway.await_workers(1)
        sizes, done = [resident_bytes(gateway.process)], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                sizes.append(resident_bytes(gateway.process))

        threading.Thread(target=watch, daemon=True).start()
        started_s = time.monotonic()
        batch = ended(gateway, submit(gateway, content))
        results = gateway.http.get(f"/v1/files/{batch['output_file_id']}/content").content
        seconds = time.monotonic() - started_s
        done.set()
    assert results.count(b"\n") == content.count(b"\n")
    return seconds, max(sizes) - sizes[0]


def main() -> None:
    files = {lines: requests(lines) for lines in (5000, 50_000)}
    rounds = [{lines: measure(content) for lines, content in files.items()} for _ in range(5)]
    for lines, content in files.items():
        seconds, growths = zip(*(found[lines] for found in rounds), strict=True)
        print(
            f"{lines:6} lines, {len(content) / 1e6:3.0f} MB: {statistics.median(seconds):.1f} s "
            f"({min(seconds):.1f} to {max(seconds):.1f}); "
            f"the gateway grew by at most {max(growths) / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
