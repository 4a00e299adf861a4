"""Attention networks with pretrained weights. Start with `zoo.load` or `zoo.finetune`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from zoo.block_registration import register_block as register_block
    from zoo.classifier.convert import convert as convert
    from zoo.classifier.graft import graft as graft
    from zoo.classifier.model import Classifier as Classifier
    from zoo.classifier.model import load as load
    from zoo.classifier.recipe import Recipe as Recipe
    from zoo.data.augmentation import Augmentation as Augmentation
    from zoo.data.config import DataSettings as DataSettings
    from zoo.data.datamodule import ImageData as ImageData
    from zoo.data.images import read_image as read_image
    from zoo.data.inputs import find_images as find_images
    from zoo.data.inspection import inspect as inspect
    from zoo.data.preprocessing import Preprocessing as Preprocessing
    from zoo.data.synthetic import draw_shapes as draw_shapes
    from zoo.deploy.export import export as export
    from zoo.deploy.exported import ExportedModel as ExportedModel
    from zoo.deploy.exported import load_exported as load_exported
    from zoo.deploy.optimize import optimize as optimize
    from zoo.detection import fpn_backbone as fpn_backbone
    from zoo.evaluation.evaluate import evaluate as evaluate
    from zoo.experiments.benchmark import benchmark as benchmark
    from zoo.experiments.compare import compare as compare
    from zoo.interpretability.gates import gate_histograms as gate_histograms
    from zoo.interpretability.gates import gates as gates
    from zoo.interpretability.grad_cam import grad_cam as grad_cam
    from zoo.interpretability.report import explain as explain
    from zoo.training.config import Config as Config
    from zoo.training.finetune import finetune as finetune
    from zoo.training.train import train as train
    from zoo.utils.errors import ZooError as ZooError
    from zoo.weights.manifest import list_models as list_models

_EXPORT_MODULES = {
    "Augmentation": "data.augmentation",
    "Classifier": "classifier.model",
    "Config": "training.config",
    "DataSettings": "data.config",
    "ExportedModel": "deploy.exported",
    "ImageData": "data.datamodule",
    "Preprocessing": "data.preprocessing",
    "Recipe": "classifier.recipe",
    "ZooError": "utils.errors",
    "benchmark": "experiments.benchmark",
    "compare": "experiments.compare",
    "convert": "classifier.convert",
    "draw_shapes": "data.synthetic",
    "evaluate": "evaluation.evaluate",
    "explain": "interpretability.report",
    "export": "deploy.export",
    "find_images": "data.inputs",
    "finetune": "training.finetune",
    "fpn_backbone": "detection",
    "gate_histograms": "interpretability.gates",
    "gates": "interpretability.gates",
    "grad_cam": "interpretability.grad_cam",
    "graft": "classifier.graft",
    "inspect": "data.inspection",
    "list_models": "weights.manifest",
    "load": "classifier.model",
    "load_exported": "deploy.exported",
    "optimize": "deploy.optimize",
    "read_image": "data.images",
    "register_block": "block_registration",
    "train": "training.train",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name on first use, because importing torch takes seconds and `zoo list` does not need it."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'zoo' has no attribute '{name}'")
    with disable_gc():  # The collector would traverse torch's objects repeatedly during the import.
        return getattr(import_module(f"zoo.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
