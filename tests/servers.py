"""A loopback HTTP server over a folder, which can be slow, or break requests in the ways that real ones do."""

import hashlib
import json
import random
import socket
import struct
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

FAULTS = ("timeout", "reset", "short body", "short range", "429", "500", "503", "no range")


class FaultServer(ThreadingHTTPServer):
    request_queue_size = 256
    together = None  # a barrier at which requests wait for each other

    def __init__(self, folder, faults=(), rate=0.2, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.faults, self.rate, self.delay = Path(folder), faults, rate, delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.broken, self.bytes_sent = [], Counter(), 0
        self.random, self.closing = random.Random(1), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        server.requests.append((time.monotonic(), self.path))
        fault = server.random.choice(server.faults) if server.faults and server.random.random() < server.rate else None
        server.broken[fault] += 1
        server.closing.wait(60 if fault == "timeout" else server.delay)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault and fault[:3].isdigit():
            self.reply(int(fault[:3]), b"", {"Retry-After": fault[4:] or "0"})
        elif fault == "rate limit":
            server.faults = ()
            self.reply(429, b"", {"RateLimit": '"resolvers";r=0;t=1'})
        elif not path.is_file():
            self.reply(404, b"", {})
        else:
            self.send_file(path, fault)

    def send_file(self, path, fault):
        status = path.stat()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        first, last = (0, status.st_size - 1) if fault == "no range" else (first, min(last, status.st_size - 1))
        last = (first + last) // 2 if fault == "short range" else last
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        headers = {"ETag": f'"{status.st_mtime_ns}"'}
        if fault == "gzip":
            headers["Content-Encoding"] = "gzip"
        if fault != "no range":
            headers["Content-Range"] = f"bytes {first}-{last}/{status.st_size}"
        self.reply(200 if fault == "no range" else 206, body, headers, fault == "short body")

    def reply(self, status, body, headers, is_cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.bytes_sent += len(body)
        self.wfile.write(body[: len(body) // 2] if is_cut else body)
        self.close_connection = is_cut


class HubHandler(Handler):
    """The few calls of the Hub's API that reading a data set takes. Each commit is a folder."""

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.reply_json([entry for entry in self.entries(self.path.split("/")[6]) if entry["path"] in asked])

    def do_GET(self):
        parts = unquote(self.path.partition("?")[0]).split("/")
        if parts[1] != "api":
            self.path = "/".join(["", self.commit(parts[5]), *parts[6:]])
            return super().do_GET()
        revision = parts[6] if len(parts) > 6 else "main"
        if parts[5:6] == ["tree"]:
            return self.reply_json(self.entries(revision))
        return self.reply_json({"id": "org/data", "sha": self.commit(revision)})

    def commit(self, revision):
        return self.server.revisions.get(revision, revision)

    def entries(self, revision):
        files = sorted((self.server.folder / self.commit(revision)).iterdir())
        return [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": str(path)} for path in files]

    def reply_json(self, value):
        self.reply(200, json.dumps(value).encode(), {})


class ModelHandler(Handler):
    """A model repository's files, as `hf_hub_download` asks for them. `failing` maps a name to its next statuses."""

    def do_HEAD(self):
        *_, revision, name = unquote(self.path).split("/")
        server = self.server
        server.requests.append((revision, name))
        commit = server.revisions.get(revision, revision)
        path = server.folder / commit / name
        if server.failing.get(name):
            status, body, headers = server.failing[name].pop(), b"", {}
        elif path.is_file():
            status, body = 200, path.read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        else:
            status, body, headers = 404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD


class S3Handler(Handler):
    """Just enough of S3 to count requests, and how many are open at once."""

    def do_HEAD(self):
        path = self.server.folder / self.path.lstrip("/")
        self.server.requests.append((time.monotonic(), "HEAD"))
        self.send_response(200)
        self.send_header("Content-Length", str(path.stat().st_size))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()

    def do_GET(self):
        if self.server.together:
            self.server.together.wait(30)
        super().do_GET()
