"""A batch's time and the gateway's memory, as its file grows. The engine is the cheap one.

python -m benchmarks.batches
"""

import statistics
import threading
import time

from benchmarks.gateway import resident_bytes
from harness.batches import ended, jsonl, submit
from harness.cluster import Cluster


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
