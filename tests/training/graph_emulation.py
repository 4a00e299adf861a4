"""An emulation of CUDA graphs on the CPU, which has their semantics.

A capture changes no tensor and rejects reads on the host. A replay runs no Python code of the captured function: it
repeats the recorded operators, with the recorded scalars, on the recorded memory.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.saved_storages = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture read a value on the host"
        inputs = _list_tensors((args, kwargs))
        for storage in (tensor.untyped_storage() for tensor in inputs):
            if storage.data_ptr() not in self.saved_storages:
                self.saved_storages[storage.data_ptr()] = storage, storage.clone()
        result = operator(*args, **kwargs or {})
        if operator.namespace != "profiler" and torch.Tag.inplace_view not in operator.tags:
            addresses = set(map(_get_address, inputs))
            outputs = [None if _get_address(x) in addresses else x.detach() for x in _list_tensors(result)]
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
            self.calls.append((operator, *arguments, outputs, torch.is_grad_enabled()))
        return result


class EmulatedRecorder:
    """A replacement for `GraphRecorder`. `replay_counts` has the number of replays of each captured graph."""

    replay_counts: list[int]

    def __init__(self, device):
        pass

    def warm_up(self, function):
        function()

    def capture(self, function):
        with torch.random.fork_rng([]), _Recording() as recording:
            result = function()
        for storage, saved in recording.saved_storages.values():
            storage.copy_(saved)
        for *_, outputs, _ in recording.calls:
            for output in outputs:
                if output is not None and output.is_floating_point():
                    output.data.fill_(torch.nan)
        index = len(self.replay_counts)
        self.replay_counts.append(0)

        def replay():
            self.replay_counts[index] += 1
            for operator, args, kwargs, outputs, is_grad_enabled in recording.calls:
                with torch.autocast("cpu", enabled=False), torch.set_grad_enabled(is_grad_enabled):
                    values = _list_tensors(operator(*args, **kwargs))
                for output, value in zip(outputs, values, strict=True):
                    if output is not None:
                        output.data.copy_(value)

        return replay, result
