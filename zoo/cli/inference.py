"""Model loading and streaming inference for `zoo predict` and `zoo embed`."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from zoo.classifier.factory import check_runnable, load_spec_and_weights
from zoo.classifier.inference import Network, iter_outputs
from zoo.data.samples import UnreadableImage
from zoo.data.sources.directories import expand_image_paths
from zoo.deploy.exported import check_file_options, is_exported_file, load_exported
from zoo.deploy.optimize import Precision, build_inference_network
from zoo.deploy.verification import FrozenModel
from zoo.utils import hardware
from zoo.utils.console import log
from zoo.utils.errors import ZooError


@dataclass(frozen=True)
class InferenceOptions:
    """The options that `zoo predict` and `zoo embed` share.

    Args:
        model: A model name, a saved model directory, a Hub repository, or an exported .onnx or .xml file.
        precision: Run through zoo.optimize, in this precision.
        calibration: A directory of representative images, for int8 calibration.
        device: cpu, cuda, cuda:1 or mps. Defaults to the best available.
    """

    model: str = "dca_se_resnet50"
    precision: Precision | None = None
    calibration: str | None = None
    device: str | None = None


class OutputStream:
    """Iterate over each image's path and network output. Unreadable images are logged and skipped.

    Args:
        paths: Files, directories or glob patterns.
        options: The model, and how to run it.
        num_classes: 0 removes the model's head.

    Attributes:
        spec: The spec of the model, which is loaded without importing Lightning.
        image_count: The number of outputs yielded so far.
    """

    def __init__(self, paths: list[str], options: InferenceOptions, num_classes: int | None = None) -> None:
        hardware.reuse_freed_memory()
        if is_exported_file(options.model):
            check_file_options(options.device, precision=options.precision, calibration=options.calibration)
            exported = load_exported(options.model)
            if num_classes == 0 and exported.labels:
                raise ZooError(
                    f"{options.model} has a head, so it gives no features. Pass the model that was exported."
                )
            self.spec, device = exported.spec, exported.device
            network: Network = exported.compute_rows
        else:
            device = hardware.select_device(options.device)
            self.spec, weights = load_spec_and_weights(options.model, num_classes=num_classes)
            check_runnable(self.spec, weights)
            net = self.spec.build_network(weights).eval().requires_grad_(False)
            model = FrozenModel(
                net, self.spec.units, self.spec, self.spec.get_detector(net) if self.spec.labels else None
            )
            network = build_inference_network(model, device, options.precision, options.calibration)
        self._outputs = iter_outputs(network, self.spec, device, expand_image_paths(paths))
        self.image_count = self._failure_count = 0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for path, output in self._outputs:
            if isinstance(output, UnreadableImage):
                self._failure_count += 1
                log.error("%s", output)
            else:
                self.image_count += 1
                yield str(path), output
        if not self.image_count:  # Raise before an empty result replaces an existing output file.
            self.check_failures()

    def check_failures(self) -> None:
        """Raise ZooError if any image was unreadable."""
        if self._failure_count:
            raise ZooError(f"{self._failure_count} of the paths could not be read.")
