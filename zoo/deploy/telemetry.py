"""The telemetry opt-out for OpenVINO, NNCF and ONNX Runtime."""

from collections.abc import Iterator
from contextlib import contextmanager

from zoo.utils.global_state import preserve_environment, preserve_global_state


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Opt out of the runtimes' default telemetry inside the context, and restore global state on exit."""
    with preserve_global_state(), preserve_environment(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1"):
        yield
