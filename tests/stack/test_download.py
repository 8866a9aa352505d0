"""A download from a stand-in for the hub, on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.cluster import Cluster, wait_for
from tests.support.models import DENSE

COMMIT = "c" * 40
FILES = {path.name: path.read_bytes() for path in DENSE.iterdir() if "expected" not in path.name}
WEIGHTS = FILES["model.safetensors"]
SMALL_CHUNKS = """
from huggingface_hub import constants
from headrace.cli import main
constants.DOWNLOAD_CHUNK_SIZE = 1 << 16
main()
"""


class Hub(BaseHTTPRequestHandler):
    """Its server has the `files`."""

    def do_GET(self):
        if self.path.startswith("/api/"):
            return self.describe()
        content = self.server.files[self.path.split("/", 5)[5]]
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, stop = int(first), min(int(last or len(content)) + 1, len(content))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", stop - start)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(content)}")
        self.end_headers()
        if self.command == "HEAD":
            return None
        if content is WEIGHTS:
            self.server.starts.append(start)
            if len(self.server.starts) == 1:
                self.wfile.write(content[: len(content) // 2])
                return self.rfile.read()  # until the client is killed
        return self.wfile.write(content[start:stop])

    do_HEAD = do_GET

    def describe(self):
        files = self.server.files
        tree = [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in files.items()]
        info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(tree if "/tree/" in self.path else info).encode())


@pytest.mark.parametrize("damaged", [False, True])
def test_a_killed_download_goes_on_from_where_it_was(tmp_path, damaged):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub, Cluster() as cluster:
        hub.files, hub.starts = FILES, []
        threading.Thread(target=hub.serve_forever, daemon=True).start()

        def start_worker():
            return cluster.spawn(
                *(sys.executable, "-c", SMALL_CHUNKS, "worker", "some/model", "--device", "cpu"),
                HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
                HF_HUB_CACHE=str(tmp_path),
            )

        first = start_worker()
        (partial,) = wait_for(lambda: [p for p in tmp_path.rglob("*.partial") if p.stat().st_size])
        first.crash()
        kept = partial.stat().st_size
        if damaged:
            partial.write_bytes(bytes(kept))

        second = start_worker()
        wait_for(lambda: "serves some/model" in second.log or second.poll() is not None)
        hub.shutdown()
        assert ("has the SHA-256" if damaged else "serves some/model") in second.log
        assert hub.starts == [0, kept]
        assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.incomplete")]
