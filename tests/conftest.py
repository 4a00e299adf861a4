"""Environment setup and fixtures for all tests."""

import atexit
import gc
import os
from pathlib import Path

# Set before torch and the Hub client are imported. Tests run in parallel, with one thread each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["HF_HUB_DISABLE_XET"] = "1"
_paths = (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))  # For sitecustomize.py.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
# Some tests import these runtimes themselves.
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}

import huggingface_hub
import pytest
from hypothesis import settings
from loopback_hub import TOKEN, LoopbackHub
from support import SHAPE_LABELS, randomize_zero_weights

import zoo
from zoo.cli import main
from zoo.data.synthetic import draw_shapes
from zoo.utils.hardware import reuse_freed_memory

reuse_freed_memory()  # The CLI sets this irreversibly, so set it first to keep tests independent of their order.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each training run ends with a garbage collection, which would traverse every imported module.


def pytest_unconfigure():
    atexit.unregister(gc.freeze)  # Otherwise Triton reports the frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """A dataset of three classes with ten synthetic images each. Tests must not modify it."""
    return draw_shapes(tmp_path_factory.mktemp("shapes"), per_class=10, size=48)


@pytest.fixture
def model():
    """A random ResNet-18 classifier for `SHAPE_LABELS`, in which every gate affects the output."""
    return randomize_zero_weights(zoo.load("dca_se_resnet18", pretrained=False, labels=SHAPE_LABELS, image_size=32))


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process, and returns (exit code, stdout, stderr)."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as error:
            exit_code = error.code or 0
        return exit_code, *capsys.readouterr()

    return run_command


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    """A mock Hugging Face Hub on the loopback interface, which the Hub client is configured to use."""
    server, constants = LoopbackHub(), huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "another-home"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)  # Configured for the real endpoint, if at all.
    yield server
    server.shutdown()
    server.server_close()
