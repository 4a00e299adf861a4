"""Runs the server of docs/serving.md, and sends it real requests."""

import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
from manual_pages import DOCS_DIRECTORY, find_code_blocks, save_file_block
from PIL import Image
from support import run_tiny_finetune

pytest.importorskip("litserve")
pytestmark = pytest.mark.slow
MAX_BATCH_SIZE = 16


def send_request(port, body=None, content_type="application/x-www-form-urlencoded", method="POST", path="/predict"):
    """Return the response's status, batch size and body. The default `content_type` is that of `curl --data-binary`."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body, {"Content-Type": content_type})
        response = connection.getresponse()
        batch_size = int(response.getheader("X-Batch-Size", 0))
        return SimpleNamespace(status=response.status, batch_size=batch_size, body=response.read())


def send_concurrently(port, requests):
    """Send each tuple of `send_request` arguments from its own thread, and return the responses in order."""
    with ThreadPoolExecutor(len(requests)) as executor:
        return list(executor.map(lambda request: send_request(port, *request), requests))


def wait_until_healthy(process, port):
    deadline = time.monotonic() + 300
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            if send_request(port, method="GET", path="/health").status == 200:
                return
        time.sleep(0.2)
    pytest.fail(f"The server did not start. Its exit code is {process.returncode}.")


@pytest.fixture
def server(tmp_path, shapes_directory):
    """The recipe's server process, its port, and the tiny model that it serves."""
    model = run_tiny_finetune(shapes_directory, tmp_path / "model")
    [(_, code)] = find_code_blocks(DOCS_DIRECTORY / "serving.md", "python")
    save_file_block(code, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # A long timeout, so that requests share a batch on a loaded machine too.
    command = [sys.executable, "serve.py", "model", f"--port={port}", "--batch-timeout=3"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        try:
            wait_until_healthy(process, port)
            yield SimpleNamespace(process=process, port=port, model=model)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def check_prediction(response, expected):
    assert response.status == 200
    body = json.loads(response.body)
    assert body["decision"] == expected.decision
    assert body["probabilities"] == pytest.approx(dict(expected), abs=1e-5)
    assert body["ood_score"] == pytest.approx(expected.ood_score, rel=1e-3) and body["is_ood"] is expected.is_ood


def test_server_batches_requests_and_isolates_errors(server, shapes_directory):
    """One test, because each pytest worker would start its own server for a shared fixture."""
    connections = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}

    paths = sorted(shapes_directory.glob("*/*.png"))[:MAX_BATCH_SIZE]
    images, predictions = [(path.read_bytes(),) for path in paths], server.model.predict(paths)
    assert len({round(prediction.ood_score, 2) for prediction in predictions}) > 8  # Swapped responses would differ.
    responses = send_concurrently(server.port, images)
    for response, expected in zip(responses, predictions, strict=True):
        check_prediction(response, expected)
    assert max(response.batch_size for response in responses) >= MAX_BATCH_SIZE / 2

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        Image.new("RGB", (64, 64)).save(encoded := io.BytesIO(), "PNG")
        invalid = [(b"",), (encoded.getvalue()[:45],), (url.encode(),), (json.dumps(url), "application/json")]
        invalid += [(bytes(paths[0]),), (json.dumps(str(paths[0])), "application/json")]
        responses = send_concurrently(server.port, invalid + images[:10])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # No connection is pending.
            listener.accept()
    for response in responses[: len(invalid)]:
        assert response.status == 400 and "an image" in json.loads(response.body)["detail"]
    for response, expected in zip(responses[len(invalid) :], predictions[:10], strict=True):
        check_prediction(response, expected)
    # This batch is larger than the number of invalid requests, so it also had a valid one.
    assert max(response.batch_size for response in responses[: len(invalid)]) > len(invalid)

    assert send_request(server.port, bytes(32 * 2**20 + 1)).status == 413
