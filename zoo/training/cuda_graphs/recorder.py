"""`GraphRecorder`: the only code of this package that calls CUDA."""

import gc
from collections.abc import Callable

import torch

from zoo.utils.errors import ZooError

_WARMUP_CALLS = 3

Replay = Callable[[], None]


class GraphRecorder:
    """Captures graphs that share one memory pool, so each replay may overwrite what the other graphs computed.

    Args:
        device: The CUDA device, which must be the current one.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], object]) -> None:
        """Call `function` on the capture stream, so that it compiles, selects algorithms and allocates workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(_WARMUP_CALLS):
                function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture[T](self, function: Callable[[], T]) -> tuple[Replay, T]:
        """Record the kernels of `function` without running them.

        Returns:
            A function that runs the kernels, and the result of `function`, whose tensors each replay fills.

        Raises:
            ZooError: `function` does something that a graph cannot hold.
        """
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Destroying an earlier graph would invalidate the capture.
        try:
            # In the default mode, a CUDA call by the loader's or NCCL's threads would invalidate the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ZooError(
                "The training step cannot be captured as a CUDA graph, which happens if the network copies values "
                f"between the GPU and the host, as `item()` does. Unset cuda_graphs. CUDA reported: {error}"
            ) from error
        finally:
            if was_gc_enabled:
                gc.enable()
        return graph.replay, result
