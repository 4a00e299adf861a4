"""Automatic selection of the image size, resize mode and augmentation, for config fields set to `auto`."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.classifier.model import Classifier
from zoo.data.augmentation import Augmentation, scale_shape
from zoo.data.cache import pad_images
from zoo.data.datamodule import ImageData
from zoo.data.images import ImageInfo
from zoo.data.preprocessing import Preprocessing, Resize, stack_images
from zoo.data.remote.streaming import exceeds_cache, preload_samples
from zoo.data.scan import ScannedImage, ScannedImages, scan_chunk
from zoo.data.transforms import Augmenter
from zoo.networks.architectures import get_architecture
from zoo.tasks import Task
from zoo.training.linear_probe import DecodedImages, FeatureCache, FeatureExtractor, View, sample_stratified
from zoo.training.probe_statistics import MIN_GROUP_SIZE, LinearProbeTest, PairwiseProbeTest, RegressionProbeTest
from zoo.utils.console import log

_SMALL_SAMPLE, _MAX_SAMPLE, _SAMPLES_PER_CLASS = 160, 480, 6
_MAX_PRELOADED_IMAGES = 4096
_PROBE_SIDE, _MIN_SIDE, _MAX_UPSCALE = 112, 128, 2
_MAX_NATIVE_SIDE, _REDUCED_SIDE = 384, 224
"""A timm network with a larger native size, such as DINOv2 with 518 px, is fine-tuned at the reduced one."""
_MAX_SQUARE_ASPECT, _MAX_ASPECT = 1.6, 12
_MIN_CROP_CANDIDATES = (0.35, 0.7)
_MAX_MEAN_SHIFT = 0.04
"""Cropping to 35% shifts natural photos by 0.01 to 0.03, and images with a fixed field of view by 0.1 to 0.7."""
_MAX_HFLIP_DETECTION, _MAX_DETECTION = 0.8, 0.65
"""The highest acceptable detection rates: for a horizontal flip, and for a vertical flip or a rotation."""


class Choice(NamedTuple):
    """A selected `value`, and a `description` of it and its reason for the log."""

    value: Any
    description: str


class AutoConfigurator:
    """Select values for `auto` fields, from a stratified sample of the training images in `data`.

    The field `NAME` is selected by the method `_select_NAME`.
    """

    def __init__(self, extractor: FeatureExtractor, data: ImageData) -> None:
        self.preprocessing, self._task = extractor.model.transform, extractor.model.spec.task
        self._extractor, self._data, images = extractor, data, _drop_copies(self._task, data.validated.images["train"])
        self._sample_size = min(max(_SAMPLES_PER_CLASS * len(self._task.labels), _SMALL_SAMPLE), _MAX_SAMPLE)
        self._images = [images[index] for index in sample_stratified(self._task, images, len(images))]
        if exceeds_cache(samples := [image.sample for image in self._images]):
            preloaded = preload_samples(samples[:_MAX_PRELOADED_IMAGES])
            self._images = [image._replace(sample=s) for image, s in zip(self._images, preloaded, strict=False)]

    def select_value(self, name: str) -> Choice:
        """Select the field `name`, inside the extractor's `inference_context`. `image_size` must be selected first."""
        return getattr(self, f"_select_{name}")()

    def _select_image_size(self) -> Choice:
        model_shape, infos, default_reason = self.preprocessing.shape, self._infos, "the model's input size"
        is_generic = get_architecture(self._extractor.model.spec.architecture).is_generic
        if is_generic and min(model_shape) > _MAX_NATIVE_SIDE:
            default_reason = f"image_size={max(model_shape)} is the model's own, and is slower"
            model_shape = (_REDUCED_SIDE, _REDUCED_SIDE)
        aspect = min(max(median(info.width / info.height for info in infos), 1 / _MAX_ASPECT), _MAX_ASPECT)
        native_side = math.sqrt(median(info.width * info.height for info in infos))
        side = min(max(_MAX_UPSCALE * native_side, _MIN_SIDE), model_side := math.sqrt(math.prod(model_shape)))
        is_elongated = not 1 / _MAX_SQUARE_ASPECT < aspect < _MAX_SQUARE_ASPECT
        stretch = math.sqrt(aspect) if is_elongated else 1
        height, width = (32 * max(round(side * factor / 32), 1) for factor in (1 / stretch, stretch))
        if not is_elongated and side == model_side and model_shape[0] == model_shape[1]:
            height, width = model_shape
        reason = "the images are elongated" if is_elongated else "the images are small"
        reason = default_reason if (height, width) == model_shape else reason
        if not _accepts_shape(self._extractor.model, (height, width)):
            (height, width), reason = self.preprocessing.shape, "the model's input size"
        self.preprocessing = self.preprocessing.override_format((height, width))
        return Choice(self.preprocessing.size, f"{self.preprocessing.size_label} ({reason})")

    def _select_resize(self) -> Choice:
        height, width = self.preprocessing.shape
        distortions = [abs(math.log(info.width / info.height * height / width)) for info in self._infos]
        # Padding preserves aspect ratios, which are informative only if they vary between images.
        candidates: dict[Resize, bool] = {
            "crop": sum(value > 0.15 for value in distortions) > len(distortions) / 4,
            "pad": sum(abs(value - median(distortions)) > 0.3 for value in distortions) > len(distortions) / 4,
        }
        for resize, applies in candidates.items():
            if applies and self._test.is_better(self._extract_features(partial(self._resize_images, resize=resize))):
                return Choice(resize, f"resize by {resize} (it separates the classes better)")
        return Choice("squash", "resize by squash")

    def _select_flip(self) -> Choice:
        return self._horizontal_flip

    def _select_upside_down(self) -> Choice:
        return self._vertical_flip

    def _select_turn(self) -> Choice:
        height, width = self.preprocessing.shape
        # A rotation after a vertical flip is also a horizontal flip.
        if height != width or not (self._vertical_flip.value and self._horizontal_flip.value):
            return Choice(False, "no rotation")
        return self._test_transform("rotation", lambda x: x.rot90(1, (2, 3)), _MAX_DETECTION, _SMALL_SAMPLE)

    def _select_min_crop(self) -> Choice:
        if self._is_underpowered:
            return Choice(1.0, "no random crops (too little evidence)")
        augmenters = [Augmenter(self._probe_preprocessing, Augmentation(x, flip=False)) for x in _MIN_CROP_CANDIDATES]
        views = [partial(self._crop_images, augmenter) for augmenter in augmenters]
        for min_crop, view in zip(_MIN_CROP_CANDIDATES, views, strict=True):
            features = self._extract_features(view)
            if self._test.compute_mean_shift(features) < _MAX_MEAN_SHIFT and not self._test.is_harmful(features):
                # Milder crops remove a small feature too rarely to detect in a few images, so test the smallest.
                if pair := self._find_unsafe_pair(views[0]):
                    return Choice(1.0, f"no random crops (they may confuse {pair})")
                return Choice(min_crop, f"random crops down to {min_crop:.0%} (labels are preserved)")
        return Choice(1.0, "no random crops (the full image matters)")

    def _test_transform(self, name: str, transform: Callable[[Tensor], Tensor], max_rate: float, count: int) -> Choice:
        """Enable a flip or rotation if it is harmless, and detected at no more than `max_rate` on `count` images."""
        if self._is_underpowered:
            return Choice(False, f"no {name} (too little evidence)")

        def transform_images(images: DecodedImages) -> Tensor:
            return transform(self._resize_images(images))

        features = self._extract_features(transform_images, count)
        if self._test.is_harmful(features):
            return Choice(False, f"no {name} (predictions change)")
        if self._test.compute_detection_rate(features) > max_rate:
            return Choice(False, f"no {name} (orientation is detectable)")
        if pair := self._find_unsafe_pair(transform_images):
            return Choice(False, f"no {name} (it may confuse {pair})")
        return Choice(True, f"{name} (harmless)")

    def _find_unsafe_pair(self, view: View) -> str | None:
        return self._pairwise_test.find_unsafe_pair(partial(self._cache.load_features, view))

    def _resize_images(self, images: DecodedImages, resize: Resize = "squash") -> Tensor:
        preprocessing = self._probe_preprocessing.override_format(resize=resize)
        return stack_images([preprocessing.resize_and_crop(groups) for groups in images.values()])

    def _crop_images(self, augmenter: Augmenter, images: DecodedImages) -> Tensor:
        buffers = pad_images([augmenter.resize_to_buffer(groups) for groups in images.values()], augmenter.buffer_shape)
        return augmenter.augment_batch(*buffers, list(images), self._probe_preprocessing.shape)

    def _extract_features(self, view: View, count: int = _SMALL_SAMPLE) -> Tensor:
        """Return the features of `view` for the first `count` readable images of the sample, one row each."""
        return torch.stack(list(self._cache.load_features(view, list(self._baseline)[:count]).values()))

    @property
    def _is_underpowered(self) -> bool:
        return self._test.is_underpowered or self._pairwise_test.is_underpowered

    @cached_property
    def _horizontal_flip(self) -> Choice:
        return self._test_transform("horizontal flip", lambda x: x.flip(3), _MAX_HFLIP_DETECTION, _MAX_SAMPLE)

    @cached_property
    def _vertical_flip(self) -> Choice:
        return self._test_transform("vertical flip", lambda x: x.flip(2), _MAX_DETECTION, _SMALL_SAMPLE)

    @cached_property
    def _infos(self) -> list[ImageInfo]:
        images = self._images[: self._sample_size]
        unscanned = [sample for sample, metadata in images if not metadata.info]
        records = [*(image.metadata for image in images), *scan_chunk(True, unscanned)]
        return [metadata.info for metadata in records if metadata.info]

    @cached_property
    def _probe_preprocessing(self) -> Preprocessing:
        shape = self.preprocessing.shape
        size = scale_shape(shape, min(_PROBE_SIDE / math.sqrt(math.prod(shape)), 1), 0)
        size = size if _accepts_shape(self._extractor.model, size) else shape
        return replace(self.preprocessing, size=size, resize="squash", crop_pct=1.0, interpolation="bilinear")

    @cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(self._extractor, self._probe_preprocessing, [image.sample for image in self._images])

    @cached_property
    def _baseline(self) -> dict[int, Tensor]:
        return self._cache.load_features(self._resize_images, range(min(self._sample_size, len(self._images))))

    @cached_property
    def _pairwise_test(self) -> PairwiseProbeTest:
        targets = self._data.encode_targets(self._task, [image.sample for image in self._images])
        load_baseline = partial(self._cache.load_features, self._resize_images)
        initial_size = max(_SMALL_SAMPLE // max(len(self._task.labels), 2), _SAMPLES_PER_CLASS)
        return PairwiseProbeTest(self._task, targets, load_baseline, self._test.standardize_features, initial_size)

    @cached_property
    def _test(self) -> LinearProbeTest:
        class_indices: dict[Any, int] = {}
        task, samples = self._task, [self._images[index].sample for index in self._baseline]
        strata = task.get_strata([sample.label for sample in samples])
        classes = torch.tensor([class_indices.setdefault(stratum, len(class_indices)) for stratum in strata])
        features, targets = torch.stack(list(self._baseline.values())), self._data.encode_targets(task, samples)
        if targets.ndim == 1:
            return LinearProbeTest(features, classes)
        return RegressionProbeTest(features, classes, targets, per_column=not task.is_scale_invariant)


def _accepts_shape(model: Classifier, shape: tuple[int, int]) -> bool:
    return get_architecture(model.spec.architecture).accepts_shape(shape, model.transform.shape)


def restrict_sizes(augmentation: Augmentation, model: Classifier) -> Augmentation:
    """Return `augmentation`, without progressive resizing if the network of `model` does not run at all its sizes."""
    shapes = (augmentation.get_shape(model.transform, index) for index in range(len(augmentation.sizes)))
    if all(_accepts_shape(model, shape) for shape in shapes):
        return augmentation
    log.info("Training only at %s: the network does not support progressive resizing.", model.transform.size_label)
    return replace(augmentation, sizes=(1.0,))


def _drop_copies(task: Task, images: ScannedImages) -> ScannedImages:
    """Keep one of each stratum's near-duplicates, since a leave-one-out probe would recognize the others.

    A stratum that would become too small to test keeps all its images.
    """
    images = sorted(images, key=lambda image: image.metadata.digest)
    strata = task.get_strata([image.sample.label for image in images])
    distinct: defaultdict[Any, dict[int, ScannedImage]] = defaultdict(dict)
    for image, stratum in zip(images, strata, strict=True):
        distinct[stratum].setdefault(image.metadata.group_digest, image)
    return [
        image
        for image, stratum in zip(images, strata, strict=True)
        if len(distinct[stratum]) < MIN_GROUP_SIZE or distinct[stratum][image.metadata.group_digest] is image
    ]
