"""`zoo.load_exported`: prediction and evaluation with an exported ONNX or OpenVINO file."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.classifier import inference
from zoo.classifier.inference import Predictions
from zoo.data.inputs import iter_images
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import UnreadableImage
from zoo.deploy.metadata import parse_metadata
from zoo.deploy.onnx import load_onnx
from zoo.deploy.openvino import load_openvino
from zoo.deploy.telemetry import disable_telemetry
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike

_LOADERS = {".onnx": load_onnx, ".xml": load_openvino}
_UNSAFE_SUFFIXES = (".pt2", ".pte")
"""A .pt2 archive can contain pickles, and a .pte file can contain a delegate's native library."""


class ExportedModel:
    """An exported file with its labels, preprocessing and thresholds, on the CPU. Create one with `zoo.load_exported`.

    Args:
        path: The .onnx or .xml file.

    Attributes:
        path: The file's path.
        metadata: The file's metadata, as text.
        labels: The name of each output.
        task: "single", "multi" or "regression".
        thresholds: The decision threshold of each label.
        transform: The preprocessing.
        precision: "fp32", "fp16" or "int8".
        attention: The attention status of the model that was exported.
    """

    device = torch.device("cpu")

    def __init__(self, path: Path) -> None:
        try:
            self._run_graph, self.metadata = _LOADERS[path.suffix](path)
        except ZooError:
            raise
        except Exception as error:  # The runtimes' errors have no other common base class.
            raise ZooError(f"{path} cannot be loaded: {error}. Pass a file that `zoo export` wrote.") from error
        self.path, self.spec = path, parse_metadata(self.metadata, path)
        self.labels, self.task, self.thresholds = list(self.spec.labels), self.spec.task_name, self.spec.thresholds
        self.transform: Preprocessing = self.spec.preprocessing
        self.precision, self.attention = self.metadata.get("precision", "fp32"), self.metadata.get("attention", "none")

    def predict(self, images: Any, top_k: int | None = None) -> list[Predictions]:
        """Predict the labels or regression values of images, as `Classifier.predict` does.

        Args:
            images: Any input that `Classifier.predict` accepts.
            top_k: The number of labels per image. By default five classes, or every label of a multi-label model.

        Returns:
            The predictions for each image. Only a standalone file has an out-of-distribution detector.

        Raises:
            ZooError: An image is unreadable, `top_k` is below 1, the model has no head, or an output is not finite.
        """
        task, results = self.spec.task, []
        count, sources = inference.resolve_top_k(task, top_k), iter_images(images, self.transform)
        for source, row in inference.iter_outputs(self.compute_rows, self.spec, self.device, sources):
            if isinstance(row, UnreadableImage):
                raise row
            results.append(inference.build_predictions(task, source, row, count))
        return results

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits, regression outputs or, without a head, features of a normalized batch of `images`."""
        return self._compute_outputs(images)[0]

    def compute_rows(self, images: Tensor) -> Tensor:
        """Return the result of `compute_logits`, followed by a column of `ood_score` if the file has that output."""
        return torch.cat(self._compute_outputs(images), 1)

    def _compute_outputs(self, images: Tensor) -> list[Tensor]:
        """Run one image at a time: a standalone graph takes no more, and OpenVINO compiles each input shape."""
        if "draft_side" in self.metadata:
            images = self.transform.restore_pixels(images)
        try:
            results = [self._run_graph(image[None].contiguous().numpy()) for image in images]
        except Exception as error:
            raise ZooError(f"{self.path} fails on images of shape {tuple(images.shape[1:])}: {error}") from error
        outputs = [torch.cat([torch.tensor(x).reshape(1, -1) for x in arrays]) for arrays in zip(*results, strict=True)]
        if self.labels and outputs[0].shape[1] != len(self.labels):
            raise ZooError(
                f"{self.path} has {outputs[0].shape[1]} outputs but {len(self.labels)} labels. Export again."
            )
        return outputs

    def use_eval_mode(self) -> AbstractContextManager[None]:
        """Return a context manager that does nothing, because a file has no training mode."""
        return nullcontext()

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalize a uint8 batch of `images`."""
        return self.transform.normalize_pixels(images)


def is_exported_file(model: object) -> bool:
    """Return whether `model` is a path with the suffix of an export format, other than a saved model's directory."""
    path = Path(model).expanduser() if isinstance(model, str | Path) else None
    return path is not None and path.suffix in (*_LOADERS, *_UNSAFE_SUFFIXES) and not path.is_dir()


def check_file_options(device: str | None, **options: object) -> None:
    """Raise `ZooError` unless `device` is the CPU or unset, and the `options`, which only a model accepts, are None."""
    for name, value in (options | {"device": None if device in ("cpu", "auto") else device}).items():
        if value is not None:
            raise ZooError(f"An exported file runs on the CPU, in its own precision. Omit {name}={value}.")


@disable_telemetry()
def load_exported(path: PathLike) -> ExportedModel:
    """Load a file that `zoo.export` wrote. No code from the file runs, and no file that it refers to is read.

    Args:
        path: An .onnx file, which runs in ONNX Runtime, or an .xml file, which runs in OpenVINO with its .bin file.

    Returns:
        A model with `predict`, which `zoo.evaluate` also accepts.

    Raises:
        ZooError: If the file is missing, corrupt or of another format, lacks the metadata of `zoo.export`, or uses
            external data or custom operators.
    """
    path = Path(path).expanduser()
    if path.suffix not in _LOADERS:
        reason = f"Loading a {path.suffix} file can run code from it. " * (path.suffix in _UNSAFE_SUFFIXES)
        raise ZooError(f"{reason}Pass an .onnx or .xml file from `zoo export`, not {path}.")
    if not path.is_file():
        raise ZooError(f"There is no file {path}. Write it with `zoo export`.")
    return ExportedModel(path)
