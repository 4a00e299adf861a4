"""Export to ExecuTorch, the runtime for phones, with XNNPACK's CPU kernels."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from zoo.classifier.inference import Network
from zoo.utils.errors import import_optional


def write_executorch(net: nn.Module, example: Tensor, metadata: dict[str, str], path: Path) -> Network:
    """Write `net` for the shape of `example`, with a method `get_metadata`, and return a callable that runs it."""
    exir = import_optional("executorch.exir", "executorch")
    xnnpack = import_optional("executorch.backends.xnnpack.partition.xnnpack_partitioner", "executorch")
    program = exir.to_edge_transform_and_lower(
        torch.export.export(net, (example.contiguous(),)),
        partitioner=[xnnpack.XnnpackPartitioner()],
        constant_methods={"get_metadata": json.dumps(metadata)},
    )
    path.write_bytes(program.to_executorch().buffer)
    runtime = import_optional("executorch.runtime", "executorch").Runtime.get()
    loaded_program = runtime.load_program(path.read_bytes())
    return lambda images: loaded_program.load_method("forward").execute([images.contiguous()])[0]
