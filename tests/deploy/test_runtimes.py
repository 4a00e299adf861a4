"""Process-wide effects of OpenVINO and ONNX Runtime: signal handling and telemetry."""

import pytest
from support import run_python

pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")


@pytest.fixture(scope="module")
def subprocess_lines(tmp_path_factory):
    """The output of one subprocess, shared by two tests that each need the runtimes' first import."""
    program = """
import gc, os, signal, subprocess, sys, threading, torch, zoo
variable_names, events = ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"), set()
runtimes = ("openvino", "nncf", "onnxruntime")
def record_event(event, arguments):
    if event == "import" and arguments[0].startswith(runtimes) or event.startswith("socket.conn"):
        events.add((event, *map(os.environ.get, variable_names)))
sys.addaudithook(record_event)
model = zoo.load("test_resnet", pretrained=False, image_size=32)
optimized = zoo.optimize(model)
optimized(torch.ones(1, 3, 32, 31))
del optimized
(collector := threading.Thread(target=gc.collect)).start()
collector.join()
signal.signal(signal.SIGCHLD, lambda *_: print("alive"))
subprocess.run("true")
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
zoo.export(model, os.environ["XDG_CACHE_HOME"] + "/model.onnx")
print(events, [os.environ[name] for name in variable_names])
"""
    telemetry_enabled = {"OPENVINO_TELEMETRY_OPTOUT": "", "ORT_DISABLE_TELEMETRY": ""}
    cache_environment = {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    return run_python("-c", program, env=telemetry_enabled | cache_environment).stdout.splitlines()


def test_signal_after_optimized_model_is_collected_does_not_crash(subprocess_lines):
    assert subprocess_lines[0] == "alive"


def test_runtimes_are_imported_and_used_with_telemetry_disabled(subprocess_lines):
    assert subprocess_lines[1:] == ["{('import', '1', '1')} ['', '']"]
