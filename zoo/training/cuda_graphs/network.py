"""Replay of a network's `forward_features` and its backward pass, as one node of the autograd graph."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.training.cuda_graphs.recorder import GraphRecorder
from zoo.utils import private_api
from zoo.utils.console import log
from zoo.utils.errors import ZooError

MAX_CAPTURES = 24
_SCALAR_TYPES = frozenset((bool, int, float, type(None)))


class GraphedFeatures:
    """A replacement for `net.forward_features` that captures one pair of graphs for each input shape.

    The head and the loss stay outside the graphs, so they can run any Python code. Gradients reach the parameters
    through autograd, so accumulation, DDP and parameter hooks work as they do without graphs.

    Args:
        net: The uncompiled network.
        device: Its device.
        use_compile: Whether to compile `forward_features` before capturing it.
    """

    def __init__(self, net: Any, device: torch.device, use_compile: bool) -> None:
        self._net, self._device = net, device
        self._forward = torch.compile(net.forward_features) if use_compile else net.forward_features
        self._network_state: list[Any] | None = None
        self._graphs: dict[tuple[Any, ...], _GraphPair] = {}
        self._recorders: dict[int, GraphRecorder] = {}
        self._capture_count = self._call_index = 0

    def start_batch(self) -> None:
        """Let the next calls reuse the memory of the previous batch's activations."""
        self._call_index = 0

    def run_features(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        """Return `net.forward_features(images, *args, **kwargs)`, from a graph if one can compute it."""
        forward = partial(self._call_forward, args, kwargs)
        has_scalar_options = all(type(value) in _SCALAR_TYPES for value in (*args, *kwargs.values()))
        graphs = has_scalar_options and self._get_graphs(forward, images, (*args, *kwargs.items()))
        return _Replay.apply(graphs, images, *graphs.parameters) if graphs else forward(images)

    def _call_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], images: Tensor) -> Any:
        return self._forward(images, *args, **kwargs)

    def _get_graphs(self, forward: Callable[..., Any], images: Tensor, options: tuple[Any, ...]) -> "_GraphPair | None":
        if (state := _get_network_state(self._net)) != self._network_state:
            self._network_state, self._graphs = state, {}
            # Calls within one batch keep their activations at the same time, so each has its own memory pool.
            self._recorders = defaultdict(partial(GraphRecorder, self._device))
        if state is None or not isinstance(images, Tensor) or torch.is_inference_mode_enabled():
            return None
        self._call_index += 1
        modes = (torch.is_grad_enabled(), *_get_autocast_state(self._device))
        key = (self._call_index, images.shape, images.stride(), images.dtype, images.requires_grad, modes, options)
        if key not in self._graphs:
            self._capture_count += 1
            if self._capture_count <= MAX_CAPTURES:
                self._graphs[key] = _GraphPair(self._recorders[self._call_index], self._net, forward, images)
            elif self._capture_count == MAX_CAPTURES + 1:
                log.warning("The network or its input shape changed %d times; capturing no more graphs.", MAX_CAPTURES)
        return self._graphs.get(key)


def _get_autocast_state(device: torch.device) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)


def _get_network_state(net: nn.Module) -> list[Any] | None:
    """Return the properties of `net` that a graph fixes, or None if its forward pass needs Python at every step."""
    state: list[Any] = []
    head = getattr(net, "get_classifier", lambda: None)()
    for module in net.modules():
        attributes = vars(module)
        is_cumulative_norm = module.training and attributes.get("momentum", 0) is None
        needs_python = is_cumulative_norm or attributes.get("grad_checkpointing") or private_api.has_hooks(module)
        if isinstance(module, nn.SyncBatchNorm) or (needs_python and module is not head and module is not net):
            return None
        state += (id(module), *(value for value in attributes.values() if type(value) in _SCALAR_TYPES))
    if vars(net).get("grad_checkpointing"):
        return None
    return state + [(tensor.data_ptr(), tensor.requires_grad) for tensor in (*net.parameters(), *net.buffers())]


class _FunctionModule(nn.Module):
    """Lets `functional_call` replace the parameters of `net` for a `function` that is not its `forward`."""

    def __init__(self, net: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.net, self.forward = net, function


class _GraphPair:
    """The forward and backward graphs of `forward` for inputs like `images`, and the tensors that they read and write.

    Attributes:
        parameters: The parameters of `net` that get a gradient.
        pending_token: Identifies the forward replay whose activations are in memory, until its backward replay.
    """

    def __init__(self, recorder: GraphRecorder, net: nn.Module, forward: Callable[..., Any], images: Tensor) -> None:
        module, device = _FunctionModule(net, forward), images.device
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        # The parameters' own autograd nodes belong to another stream, and hold the hooks of DDP and of the user.
        aliases: dict[str, Tensor] = {name: nn.Parameter(value.detach()) for name, value in trainable.items()}
        self.images = images.detach().clone().requires_grad_(images.requires_grad)
        leaves = [*aliases.values(), *[self.images] * images.requires_grad]

        def run_forward() -> Any:
            with torch.autocast(device.type, *_get_autocast_state(device), cache_enabled=False):
                output = torch.func.functional_call(module, aliases, (self.images,))
            if not isinstance(output, Tensor):
                raise ZooError(f"forward_features returns a {type(output).__name__}, not a tensor. Unset cuda_graphs.")
            return output

        def run_backward(output: Tensor, output_gradient: Tensor) -> tuple[Any, ...]:
            if not output.requires_grad:
                return (None,) * len(leaves)
            with torch.autocast(device.type, enabled=False):
                return torch.autograd.grad(output, leaves, output_gradient, allow_unused=True)

        self.replay_backward: Callable[[], Any] | None
        buffers = list(net.buffers())
        saved_buffers = [buffer.clone() for buffer in buffers]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            recorder.warm_up(lambda: run_backward(output := run_forward(), torch.zeros_like(output)))
            for buffer, saved in zip(buffers, saved_buffers, strict=True):
                buffer.data.copy_(saved)
            self.replay_forward, output = recorder.capture(run_forward)
            self.output, self.output_gradient = output.detach(), torch.zeros_like(output)
            backward = partial(run_backward, output, self.output_gradient)
            self.replay_backward, gradients = recorder.capture(backward) if output.requires_grad else (None, backward())
        used = [pair for pair in zip(trainable.values(), gradients, strict=False) if pair[1] is not None]
        self.parameters, self.gradients = [pair[0] for pair in used], [pair[1] for pair in used]
        self.gradients += gradients[len(trainable) :]
        self.pending_token: object = None


class _Replay(torch.autograd.Function):
    """Replays a `_GraphPair`. Its results are copies, because `.grad` would otherwise alias the graph's memory."""

    @staticmethod
    def forward(ctx: Any, graphs: Any, images: Tensor, *parameters: Tensor) -> Tensor:
        graphs.images.copy_(images)
        graphs.replay_forward()
        ctx.graphs = graphs
        ctx.token = graphs.pending_token = object()
        return graphs.output.clone()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        graphs = ctx.graphs
        if graphs.pending_token is not ctx.token or torch.is_grad_enabled():
            raise ZooError(
                "A CUDA graph allows one backward pass for each forward pass, in the same batch and without "
                "create_graph. Unset cuda_graphs."
            )
        graphs.pending_token = None
        graphs.output_gradient.copy_(output_gradient)
        graphs.replay_backward()
        gradients = private_api.clone_tensors(graphs.gradients)
        return None, gradients.pop() if graphs.images.requires_grad else None, *gradients
