"""`zoo.Classifier` and `zoo.load`: prediction, embeddings, saving, loading and upload to the Hub."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.classifier import factory, inference
from zoo.classifier.inference import Network, Predictions
from zoo.classifier.lightning_module import ClassifierModule, get_training_data
from zoo.classifier.recipe import Recipe
from zoo.data.datamodule import ImageData
from zoo.data.images import ImageSource
from zoo.data.inputs import iter_images
from zoo.data.preprocessing import Preprocessing, Resize, Size
from zoo.data.samples import TaskName, UnreadableImage
from zoo.networks.architectures import get_first_parameter
from zoo.networks.ood import ScoredNetwork
from zoo.tasks import TASKS
from zoo.utils import distributed, hardware
from zoo.utils.atomic_directory import lock_directory
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.files import PathLike
from zoo.utils.private_api import has_hooks, unwrap_compiled
from zoo.weights import hub
from zoo.weights.hub_upload import check_push, push_release
from zoo.weights.publishing import Release, UploadResult
from zoo.weights.resolver import find_model_directory
from zoo.weights.serialization import save_model
from zoo.weights.spec import ModelSpec, get_attention_status
from zoo.weights.state_dict import Weights, check_state_dict, gather_weights, split_added_weights


class Classifier(ClassifierModule):
    """A network with its class names and preprocessing, as a LightningModule. Create one with `zoo.load`.

    Args:
        spec: The architecture, labels, task and preprocessing, or their dictionary from a checkpoint.
        net: The network. None builds one from `spec`, with random weights.
        recipe: The optimization settings, or a dictionary of their fields.

    Attributes:
        net: The bare network, with timm's interface.
        recipe: The optimization settings that a `Trainer` uses.
        run_folder: The output directory of the `zoo.finetune` or `zoo.train` run that produced the model, or None.
    """

    run_folder: Path | None = None
    _saved_directory: Path | None = None

    def __init__(
        self, spec: ModelSpec | dict[str, Any], net: nn.Module | None = None, recipe: Recipe | dict | None = None
    ) -> None:
        if isinstance(spec, dict):
            spec = ModelSpec.from_config(spec, "the checkpoint")
        recipe = recipe if isinstance(recipe, Recipe) else Recipe(**recipe or {})
        super().__init__(spec, spec.build_network() if net is None else net, recipe)
        self._update_spec()

    def _update_spec(self, **fields: Any) -> None:
        """Replace `fields` of the spec, and update the network's configs, which timm's helpers read."""
        self.spec = replace(self.spec, **fields)
        cfg = self.spec.pretrained_cfg | {"architecture": self.spec.architecture}
        self.net.pretrained_cfg = self.net.default_cfg = cfg
        self.update_head_hook()

    @property
    def labels(self) -> list[str]:
        """The class names, in output order. Assigning as many other names renames them, and clears saved metrics."""
        return list(self.spec.labels)

    @labels.setter
    def labels(self, names: Sequence[str]) -> None:
        if len(names) != len(self.spec.labels):
            raise ZooError(f"labels has {len(names)} names, but the model has {len(self.spec.labels)} classes.")
        renamed = dict(zip(self.spec.labels, names, strict=True))
        thresholds = {renamed[label]: value for label, value in self.spec.thresholds.items()}
        metrics = self.spec.metrics if tuple(names) == self.spec.labels else {}
        self._update_spec(labels=tuple(names), thresholds=thresholds, metrics=metrics)

    @property
    def thresholds(self) -> dict[str, float]:
        """The decision threshold of each label, or of the positive class of two. Assigning clears saved metrics."""
        return dict(self.spec.thresholds)

    @thresholds.setter
    def thresholds(self, values: Mapping[str, float]) -> None:
        self._update_spec(thresholds={label: float(v) for label, v in values.items()}, metrics={})

    @property
    def transform(self) -> Preprocessing:
        """The evaluation transform, from a PIL image or a path to a normalized tensor."""
        return self.spec.preprocessing

    @transform.setter
    def transform(self, preprocessing: Preprocessing) -> None:
        factory.check_input_shape(self.spec, preprocessing)
        self._update_spec(preprocessing=preprocessing, metrics={})

    @property
    def task(self) -> str:
        """The task's name: "single", "multi" or "regression"."""
        return self.spec.task_name

    @property
    def attention(self) -> str:
        """The attention status: "trained", "neutral" (it computes what its parent does), "untrained" or "none"."""
        return get_attention_status(self.spec, self.net)

    def copy(self) -> Self:
        """Return a deep copy that is uncompiled, and has none of the layers frozen that a running fit froze."""
        duplicate = deepcopy(self)
        duplicate.teardown("fit")
        duplicate.net = unwrap_compiled(duplicate.net)
        return duplicate

    def use_eval_mode(self) -> AbstractContextManager[None]:
        """Return a thread-safe context manager that sets eval mode, and restores each module's mode on exit."""
        return inference.use_eval_mode(self)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Call the model on a batch of `images` of any dtype and on any device."""
        return self(self.normalize_images(images.to(self.device)).to(get_first_parameter(self.net)))

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the head's input for a batch of `images` of any dtype and on any device."""
        net = unwrap_compiled(self.net)
        batch = self.normalize_images(images.to(self.device)).to(get_first_parameter(net))
        return net.forward_head(net.forward_features(batch), pre_logits=True)

    def predict(self, images: Any, top_k: int | None = None) -> list[Predictions]:
        """Predict the labels or regression values of images.

        Args:
            images: One or many paths, directories, glob patterns, bytes, binary files, PIL images, or uint8 arrays
                or tensors in RGB order. They are read lazily.
            top_k: The number of labels per image. By default five classes, or every label of a multi-label model.

        Returns:
            For each image, a list of (label, probability) pairs by descending probability, or of (column, value)
            pairs for regression. Each list also has the attributes `path`, `decision`, `ood_score` and `is_ood`.
            The last two are None if the model has no out-of-distribution detector.

        Raises:
            ZooError: An image is unreadable, `top_k` is below 1, the model has no head, or an output is not finite.
        """
        task = self.spec.task
        count = inference.resolve_top_k(task, top_k)
        with self.use_eval_mode():
            rows = self._iter_outputs(self._build_prediction_network(), images)
            return [inference.build_predictions(task, source, row, count) for source, row in rows]

    def _build_prediction_network(self) -> Network:
        """Return a function from a normalized batch to the outputs, followed by the `ood_score` if there is one."""
        if (detector := self.get_saved_spec().get_detector(self.net)) is None:
            return self.compute_logits
        network = ScoredNetwork(unwrap_compiled(self.net), detector)

        def compute_rows(images: Tensor) -> Tensor:
            logits, scores = network(images.to(get_first_parameter(self.net)))
            # `ScoredNetwork` calls the network's parts, so hooks on the whole need a pass of their own.
            is_hooked = any(map(has_hooks, (self, self.net, network.net)))
            outputs = self.compute_logits(images) if is_hooked else self.spec.units.unscale_outputs(logits)
            return torch.cat([outputs.float(), scores[:, None]], 1)

        return compute_rows

    def embed(self, images: Any) -> Tensor:
        """Compute the pooled features that are the head's input.

        Args:
            images: Any input that `predict` accepts.

        Returns:
            An (N, D) float32 tensor on the CPU.

        Raises:
            ZooError: An image is unreadable, or a feature is not finite.
        """
        buffer = bytearray()  # Keeping many small tensors would fragment the heap.
        with self.use_eval_mode():
            for _, row in self._iter_outputs(self.compute_features, images):
                buffer += row.numpy().tobytes()
        feature_count = unwrap_compiled(self.net).head_hidden_size
        return torch.from_numpy(np.frombuffer(buffer, np.float32).reshape(-1, feature_count))

    def _iter_outputs(self, network: Network, images: Any) -> Iterator[tuple[ImageSource, Tensor]]:
        sources = iter_images(images, self.transform)
        for source, row in inference.iter_outputs(network, self.spec, self.device, sources):
            if isinstance(row, UnreadableImage):
                raise row
            yield source, row

    def setup(self, stage: str) -> None:
        """Before a fit on `ImageData`, adapt the model to the data's task and intensity statistics."""
        if stage == "fit" and (data := get_training_data(self.trainer)):
            preprocessing = data.split_manager.fit_preprocessing(self.spec.trained_on, self.transform)
            data.split_manager.adapt_to_model(self.spec.trained_on, preprocessing)
            self.adapt_to_data(data, self.labels, preprocessing)
        super().setup(stage)

    def get_checked_weights(self) -> Weights:
        """Return the state dictionary of `net`, or raise `ZooError` if its layers no longer match the spec."""
        check_state_dict(weights := unwrap_compiled(self.net).state_dict(), self.spec.build_meta_network())
        return weights

    def adapt_to_data(self, data: ImageData, labels: Sequence[str], preprocessing: Preprocessing) -> bool:
        """Replace the stem and the head in place, if new data requires it.

        Args:
            data: The source of the task and of the regression targets' scale.
            labels: The new output names.
            preprocessing: The new preprocessing, which sets the number of input channels.

        Returns:
            Whether any output kept its weights.
        """
        task = TASKS[data.index.task](tuple(labels))
        scaler = task.fit_scaler(data.encode_targets(task))
        spec, rows = factory.adapt_spec(self.spec, labels, preprocessing, task.name, scaler)
        net = unwrap_compiled(self.net)
        if spec != self.spec or len(rows) < len(labels):
            weights = factory.adapt_weights(self.get_checked_weights(), self.spec, spec, rows)
            if (adapted_net := factory.replace_layers(net, self.spec, spec, weights)) is not net:
                self.net = adapted_net
            self._update_spec(**vars(spec) | {"unscales_in_forward": spec.unscales_in_forward and bool(rows)})
        return bool(rows)

    def save_pretrained(self, path: PathLike) -> None:
        """Save the weights, configuration and model card. In a distributed run, call it on every rank.

        Args:
            path: The output directory, which `zoo.load` accepts.

        Raises:
            ZooError: The directory is locked, other files would be overwritten, or layers of `net` were replaced.
        """
        weights, directory = gather_weights(self), Path(path).expanduser()
        if distributed.get_rank() == 0:
            with lock_directory(directory):
                save_model(directory, self.get_saved_spec(), weights)
        self._saved_directory = directory.absolute()

    def push_to_hub(
        self,
        repo_id: str,
        private: bool = True,
        token: str | None = None,
        commit_message: str = "Upload model",
        license: str | None = None,
        card: str | None = None,
        dry_run: bool = False,
    ) -> UploadResult | None:
        """Upload the model to the Hugging Face Hub in one commit.

        The model card keeps the edits made on the Hub, and those in the directory where these weights are saved.
        In a distributed run, call it on every rank. Only rank zero uploads.

        Args:
            repo_id: The repository, as "user/name".
            private: False makes a new repository public, and allows uploading to an existing public one.
            token: The Hub token. By default, the one from `hf auth login` or HF_TOKEN.
            commit_message: The commit's title.
            license: A Hub license identifier. By default, the one that you set in a card, or that of the initial
                weights.
            card: The text of a README to upload instead of the saved or generated model card.
            dry_run: Return the files without uploading them.

        Returns:
            The repository, the commit and the files on rank zero, and None on other ranks.

        Raises:
            ZooError: An argument is invalid, the initial weights' license forbids the model's, or the upload fails.
        """
        check_push(repo_id, token, license, private, dry_run)
        weights = gather_weights(self)
        if distributed.get_rank() != 0:
            return None
        directories = filter(None, (self._saved_directory, self.run_folder))
        release = Release(repo_id, self.get_saved_spec(), weights, card, directories, license)
        if dry_run:
            return UploadResult(repo_id, None, release.build_files({}))
        return push_release(release, private, token, commit_message)

    @classmethod
    def from_pretrained(
        cls,
        ref: PathLike,
        pretrained: bool = True,
        *,
        num_classes: int | None = None,
        labels: Sequence[str] | None = None,
        task: TaskName | None = None,
        in_chans: int | None = None,
        image_size: Size | None = None,
        resize: Resize | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> Self:
        """Load a classifier by name, from a directory, or from the Hugging Face Hub.

        Args:
            ref: A model name, "name.tag", a saved model's directory, or "user/repo[@revision]" on the Hub, or its URL.
            pretrained: False initializes the weights randomly.
            num_classes: A different number of classes creates a new, untrained head. 0 removes the head.
            labels: The class names. Classes that the model already has keep their weights.
            task: "single" for multiclass, "multi" for multi-label, or "regression".
            in_chans: The number of input channels. The first convolution is adapted.
            image_size: The input size for `transform` and `predict`: a side length, or (height, width).
            resize: How images are resized to `image_size`: "crop", "pad" or "squash".
            revision: A Hub branch, tag or commit.
            token: A Hub token.
            cache_dir: The download cache directory.
            local_files_only: Use only the cache, without network access.
            options: drop_path_rate, drop_rate, drop_block_rate, output_stride, zero_init_last, small_stem,
                attention_args, attention_stages (the stages with attention, counted from 1), recipe, and the named
                parameters of a subclass's constructor.

        Returns:
            A float32 classifier on the CPU, in eval mode.

        Raises:
            ZooError: An argument is invalid, or the model cannot be found or loaded.
        """
        parameter_names = {"recipe", *inspect.signature(cls).parameters}
        arguments = {name: options.pop(name) for name in parameter_names & options.keys()}
        download_options = hub.DownloadOptions(revision, token, cache_dir, local_files_only)
        spec, weights = factory.load_spec_and_weights(
            ref, pretrained, num_classes, labels, task, (image_size, resize, in_chans), download_options, options
        )
        if weights is None:
            return cls(spec, spec.build_network(), **arguments).eval()
        model = cls.from_weights(spec, weights, **arguments)
        model._saved_directory = find_model_directory(ref)  # noqa: SLF001
        return model

    @classmethod
    def from_weights(cls, spec: ModelSpec, weights: Weights, **arguments: Any) -> Self:
        """Build a classifier from a spec and its weights.

        Args:
            spec: The model's spec.
            weights: The network's weights, and any of layers that a subclass adds. Added layers without saved
                weights keep their initialization.
            arguments: Keyword arguments for the constructor.

        Returns:
            The classifier, in eval mode.

        Raises:
            ZooError: The weights do not match the layers, or the model needs a subclass's `forward`.
        """
        factory.check_runnable(spec, weights, cls._has_custom_forward())
        model = cls(spec, spec.build_network(weights), **arguments)
        if cls is not Classifier:
            added, state = split_added_weights(weights)[1], model.state_dict()
            if mismatched := [key for key in added if key not in state or state[key].shape != added[key].shape]:
                raise ZooError(f"{cls.__name__} has no layers matching the saved {format_truncated_list(mismatched)}.")
            model.load_state_dict(added, strict=False)
        return model.eval()


load = Classifier.from_pretrained


def load_on_device(model: PathLike | Classifier, device: hardware.Device | None) -> Classifier:
    """Load `model` for inference on `device`, by default the best one. A `Classifier` is copied, never moved."""
    device = hardware.select_device(device)
    return (model.copy().float().eval() if isinstance(model, Classifier) else load(model)).to(device)
