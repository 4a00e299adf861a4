"""ONNX tracing, loading of ONNX files, and ONNX Runtime sessions."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.utils.errors import ZooError, import_optional
from zoo.utils.global_state import suppress_logs

_LOG_LEVEL_FATAL = 4
"""ONNX Runtime also raises each error that it logs."""


def trace_to_onnx(net: nn.Module, example: Tensor, outputs: list[str], dynamic_shapes: Any = None) -> Any:
    """Trace `net` on `example`, and return an `ONNXProgram` with the input "images" and the output names `outputs`."""
    import_optional("onnxscript", "onnx")
    with suppress_logs(["torch.onnx"], level=logging.ERROR):
        warnings.simplefilter("ignore", FutureWarning)
        program: Any = torch.onnx.export(
            net, (example,), input_names=["images"], output_names=outputs, dynamic_shapes=dynamic_shapes, verbose=False
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # The metadata contains local file paths.
    return program


def create_session(model: Any) -> Any:
    """Create an ONNX Runtime CPU session for the `ModelProto` `model`, with as many threads as torch has."""
    onnxruntime = import_optional("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _LOG_LEVEL_FATAL
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def load_onnx(path: Path) -> tuple[Callable[[Any], list[Any]], dict[str, str]]:
    """Load an exported ONNX file, without the resize graph of a standalone one.

    Returns:
        A function from an image batch to the logits and any `ood_score`, as NumPy arrays, and the metadata.

    Raises:
        ZooError: If the file has external data or custom operators, or is a standalone file of an earlier version.
    """
    onnx = import_optional("onnx", "onnx")
    model = onnx.load_model_from_string(path.read_bytes())
    _check_self_contained(model, path)
    metadata, graph = {entry.key: entry.value for entry in model.metadata_props}, model.graph
    if resize_count := next((i + 1 for i, node in enumerate(graph.node) if "framed" in node.output), 0):
        if "draft_side" not in metadata:
            raise ZooError(
                f"{path} is a standalone file of an earlier version, which resizes differently. Export again."
            )
        del graph.node[:resize_count]
        graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("framed", onnx.TensorProto.FLOAT, None))
    session, input_name = create_session(model), graph.input[0].name
    output_names = ["logits", *(output.name for output in graph.output if output.name == "ood_score")]
    return lambda images: session.run(output_names, {input_name: images}), metadata


def _check_self_contained(message: Any, path: Path) -> None:
    """Raise `ZooError` if any part of the protobuf `message` refers to another file or to a custom operator."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.external_data or message.data_location == message.EXTERNAL:
            raise ZooError(f"{path} stores {message.name!r} in another file. Pass a file that `zoo export` wrote.")
        return
    if message.DESCRIPTOR.name == "NodeProto" and message.domain not in ("", "ai.onnx"):
        operator = f"{message.domain}.{message.op_type}"
        raise ZooError(f"{path} uses the custom operator {operator!r}. Pass a file that `zoo export` wrote.")
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _check_self_contained(child, path)
