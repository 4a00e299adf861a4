"""Loopback servers for a directory of shards, which count the file bytes that they send."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

HUB_REPOSITORY = "datasets/me/shapes"


@contextmanager
def serve_in_thread(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class HttpStore(ThreadingHTTPServer):
    """A web server for `directory`, which also serves it as the Hub dataset `HUB_REPOSITORY`.

    Attributes:
        select_fault: Given the method and path of a request, returns None, a (status, headers) pair, or the name of
            a fault in the body: drop closes the connection early, truncate declares the short length, and flip
            changes one bit.
        required_query: The query that a request must have, byte for byte.
        requests: The (time, method, path) of each request.
    """

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.directory, self.url = directory, f"http://127.0.0.1:{self.server_port}"
        self.select_fault, self.required_query, self.sends_etag = lambda method, path: None, None, True
        self.requests, self.body_sizes = [], []

    def inject_faults(self, method, *faults):
        """Answer the next `method` requests for shards with `faults`."""
        pending = list(faults)
        self.select_fault = lambda m, path: pending.pop(0) if pending and m == method and ".tar" in path else None


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.requests.append((time.time(), self.command, path))
        if isinstance(fault := server.select_fault(self.command, path), tuple):
            return self.respond(*fault)
        if server.required_query not in (None, query):
            return self.respond(403)
        if path.startswith("/api/"):
            return self.respond(200, body=json.dumps(self.describe_repository(path)).encode())
        file = server.directory / unquote(path).removeprefix(f"/{HUB_REPOSITORY}/resolve/main").lstrip("/")
        if file.is_dir():
            links = (f'<a href="{child.name}{"/" * child.is_dir()}">' for child in file.iterdir())
            return self.respond(200, {"Content-Type": "text/html"}, "".join(links).encode())
        return self.send_file(file.read_bytes(), fault) if file.exists() else self.respond(404)

    do_HEAD = do_GET

    def send_file(self, content, fault):
        status, headers = 200, {"ETag": hashlib.md5(content).hexdigest()} if self.server.sends_etag else {}
        if self.headers["Range"] == "bytes=0-0":
            status, headers["Content-Range"], content = 206, f"bytes 0-0/{len(content)}", content[:1]
        if fault == "drop":
            headers["Content-Length"] = len(content)
        if fault:
            content = content[:-1] + b"\1" if fault == "flip" else content[: len(content) // 2]
        if self.command == "GET":
            self.server.body_sizes.append(len(content))
        self.respond(status, headers, content)

    def describe_repository(self, path):
        if "/tree/" not in path:
            return {"id": "me/shapes", "sha": "0" * 40}
        entries = []
        for file in self.server.directory.iterdir():
            digest, size = hashlib.sha256(file.read_bytes()).hexdigest(), file.stat().st_size
            lfs = {"oid": digest, "size": size, "pointerSize": 130}
            entries.append({"type": "file", "path": file.name, "size": size, "oid": digest[:40], "lfs": lfs})
        return entries


@contextmanager
def serve_s3_bucket(directory, monkeypatch):
    """Run moto's S3 server with `directory` in s3://bucket/data, and point all S3 clients at it."""
    environment = {"AWS_ACCESS_KEY_ID": "dummy-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    import s3fs
    from moto.server import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    app, body_sizes = create_backend_app("s3"), []

    def count_bytes(request, start_response):
        body = b"".join(app(request, start_response))
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".tar"):
            body_sizes.append(len(body))
        return [body]

    handler = type("QuietHandler", (WSGIRequestHandler,), {"log": lambda *_: None})
    with serve_in_thread(make_server("127.0.0.1", 0, count_bytes, threaded=True, request_handler=handler)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{server.server_port}")
        server.client = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
        server.url, server.body_sizes = "s3://bucket/data", body_sizes
        server.client.call_s3("create_bucket", Bucket="bucket")
        for path in directory.iterdir():
            server.client.pipe_file(f"{server.url}/{path.name}", path.read_bytes())
        try:
            yield server
        finally:
            server.client.rm("bucket", recursive=True)  # moto's state is global.
