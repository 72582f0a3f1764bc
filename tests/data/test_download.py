"""Downloads from a loopback server that truncates, stalls or delays its responses."""

import functools
import hashlib
import http.server
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import open_data, write_file, write_official_zips

from tsr_jax import UserError, signs
from tsr_jax.data import download

CHUNK = download._CHUNK_BYTES
CONTENT = random.Random(0).randbytes(3 * CHUNK + 100)


class Handler(http.server.BaseHTTPRequestHandler):
    """Applies the next of `server.faults` to each request."""

    def do_GET(self):
        offset = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.offsets.append(offset)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault in ("delay", "no response"):
            self.server.stopped.wait(0.3 if fault == "delay" else None)
        body = CONTENT if fault == "ignore range" else CONTENT[offset:]
        self.send_response({"ignore range": 200, "unavailable": 503}.get(fault, 206))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault != "no response":
            short_body = body[:CHUNK]
            bodies = {"truncate": short_body, "stall": short_body, "corrupt": body[::-1]}
            self.wfile.write(bodies.get(fault, body))
        if fault == "stall":
            self.server.stopped.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TSR_JAX_CACHE", str(tmp_path / "cache"))
    line = f"a.zip {len(CONTENT)} {hashlib.sha256(CONTENT).hexdigest()}"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.offsets, server.stopped = [], [], threading.Event()
        server.checksums_file = str(write_file(tmp_path / "checksums.txt", line))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()


def download_content(server, port=None):
    url = f"http://127.0.0.1:{port or server.server_port}"
    return (download.download_gtsrb(url, server.checksums_file) / "a.zip").read_bytes()


@pytest.mark.parametrize(
    ("faults", "expected_offsets"),
    [
        (["truncate"] * 3, [0, CHUNK, 2 * CHUNK, 3 * CHUNK]),
        (["stall"], [0, CHUNK]),
        (["no response", "unavailable"], [0, 0, 0]),
        (["truncate", "ignore range"], [0, CHUNK]),
    ],
)
def test_interrupted_transfer_resumes(server, monkeypatch, faults, expected_offsets):
    monkeypatch.setattr(download, "_READ_TIMEOUT_SECONDS", 1)
    server.faults = faults
    assert download_content(server) == CONTENT and server.offsets == expected_offsets


def test_next_call_resumes_after_a_failure(server):
    server.faults = ["truncate", *["unavailable"] * 3]
    with pytest.raises(UserError, match=f"after {CHUNK:,} of {len(CONTENT):,} bytes .*503"):
        download_content(server)
    assert download_content(server) == CONTENT and server.offsets[-1] == CHUNK


def test_concurrent_jobs_download_once_from_a_slow_server(server, monkeypatch):
    monkeypatch.setattr(download, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    server.faults = ["delay"]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(download_content, [server] * 3)) == [CONTENT] * 3
    assert server.offsets == [0]


def test_file_with_a_wrong_checksum_is_discarded(server):
    server.faults = ["corrupt"]
    with pytest.raises(UserError, match="wrong checksum"):
        download_content(server)
    assert download_content(server) == CONTENT and server.offsets == [0, 0]


def test_source_gtsrb_is_the_downloaded_archives(gtsrb, tmp_path):
    directory = write_official_zips(gtsrb, tmp_path / "served")
    lines = [
        f"{path.name} {path.stat().st_size} {hashlib.sha256(path.read_bytes()).hexdigest()}"
        for path in directory.iterdir()
    ]
    checksums = str(write_file(tmp_path / "checksums.txt", "\n".join(lines)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"url": f"http://127.0.0.1:{server.server_port}", "checksums": checksums}
        assert len(open_data("gtsrb", **settings).get_indices("test")) == 86
        server.shutdown()
    assert open_data("gtsrb", **settings).classes == signs.NAMES


def test_refused_connection_names_the_alternatives(server):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"Cannot download.*path of a copy.*drawn"):
            download_content(server, closed_socket.getsockname()[1])
