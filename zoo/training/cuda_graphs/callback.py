"""The callback that makes a fit replay its steps as CUDA graphs."""

from functools import partial, update_wrapper
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from zoo.training.cuda_graphs.network import GraphedFeatures
from zoo.training.cuda_graphs.optimizer import CAPTURABLE_OPTIMIZERS, GraphedStep
from zoo.utils.private_api import unwrap_compiled


class CudaGraphs(Callback):
    """Replay the backbone's forward and backward passes and the optimizer's update as CUDA graphs.

    The network is patched only during `training_step`, so validation, copies and saved models do not see the graphs.
    Add this callback after any that copies the model.
    """

    def __init__(self) -> None:
        self._net: Any = None
        self._steps: dict[Any, GraphedStep] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._net = unwrap_compiled(pl_module.net)
        self._features: Any = GraphedFeatures(self._net, pl_module.device, use_compile=self._net is not pl_module.net)
        self._run_features: Any = torch.compiler.disable(self._features.run_features)
        self._original_features = vars(self._net).get("forward_features")
        for optimizer in trainer.optimizers:
            if type(optimizer) in CAPTURABLE_OPTIMIZERS:
                self._steps[optimizer] = step = GraphedStep(optimizer, pl_module.device)
                # A scheduler checks for an attribute that it set on `step`.
                vars(optimizer)["step"] = update_wrapper(partial(step.run_step), step.original_step)

    def on_train_batch_start(self, *_: Any) -> None:  # type: ignore[override]
        self._features.start_batch()
        self._net.forward_features = self._run_features

    def _restore_network(self, *_: Any) -> None:
        if self._net is not None:
            vars(self._net).pop("forward_features", None)
            if self._original_features:
                self._net.forward_features = self._original_features

    def _release_graphs(self, *_: Any) -> None:
        self._restore_network()
        for optimizer, step in self._steps.items():
            optimizer.step = step.original_step
        self._net = self._features = self._run_features = None
        self._steps = {}

    on_before_backward = on_train_batch_end = _restore_network  # type: ignore[assignment]
    on_train_end = on_exception = _release_graphs  # type: ignore[assignment]
