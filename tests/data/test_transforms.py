"""Augmentation of decoded training images."""

import pickle
import random

import numpy as np
import pytest
import torch
from image_files import make_dataset, make_multichannel_tiff, make_random_array, make_tiff
from PIL import Image

import zoo
from zoo.data.augmentation import Augmentation
from zoo.data.cache import pad_images
from zoo.data.transforms import Augmenter, Views, warp_images
from zoo.deploy.verification import get_sample_photo

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

PREPROCESSING = zoo.Preprocessing(size=32)
STRONG_AUGMENTATION = Augmentation(randaugment="rand-m9-n3-p1-mstd0.5-inc1")
# Tolerances in uint8 levels. Resampling uses bfloat16 on some processors, and both compared images are rounded.
RESAMPLING_ERROR, ROUNDING_ERROR = 256 * torch.finfo(torch.bfloat16).eps, 0.5
MAX_LEVEL_ERROR = RESAMPLING_ERROR + 2 * ROUNDING_ERROR


def augment_file(file, preprocessing, augmentation=STRONG_AUGMENTATION, seeds=range(12), shape=(24, 24)):
    augmenter = pickle.loads(pickle.dumps(Augmenter(preprocessing, augmentation)))
    (sample,), _ = make_dataset([file])
    buffers = pad_images([augmenter.decode_sample(sample)] * len(seeds), augmenter.buffer_shape)
    return augmenter.augment_batch(*buffers, seeds, shape)


@pytest.mark.parametrize("channels", [1, 3, 13])
def test_augmentation_depends_only_on_the_seed(channels):
    file = make_multichannel_tiff(make_random_array((40, 60, max(channels, 3))))
    rng_states = pickle.dumps((random.getstate(), np.random.get_state()))
    batch = augment_file(file, PREPROCESSING.override_format(channels=channels), seeds=[1, 2, 1])
    assert pickle.dumps((random.getstate(), np.random.get_state())) == rng_states
    assert (batch.shape, batch.dtype) == ((3, channels, 24, 24), torch.uint8)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(batch[0], batch[2]) and not torch.equal(batch[0], batch[1])


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_channels_stay_aligned(resize):
    file = make_multichannel_tiff(make_random_array((40, 60, 1)).repeat(5, axis=2))
    batch = augment_file(file, PREPROCESSING.override_format(resize=resize, channels=5))
    assert (batch == batch[:, :1]).all()


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_multichannel_images_are_cropped_like_rgb(resize):
    array = make_random_array((40, 60, 5))
    five_channels = zoo.Preprocessing(32, resize=resize, mean=(*PREPROCESSING.mean, 0.1, 0.9), std=(0.2,) * 5)
    rgb_batch = augment_file(
        make_multichannel_tiff(array[..., :3]), PREPROCESSING.override_format(resize=resize), Augmentation()
    )
    assert torch.equal(augment_file(make_multichannel_tiff(array), five_channels, Augmentation())[:, :3], rgb_batch)


def test_16_bit_images_are_augmented_like_8_bit_copies():
    dark_pixels = make_random_array((40, 60, 3), high=50)
    scaled = zoo.Preprocessing(32, integer_scale=[(0, 65_535)])
    assert torch.equal(
        augment_file(make_tiff(dark_pixels * np.uint16(257)), scaled),
        augment_file(make_tiff(dark_pixels), PREPROCESSING),
    )


@hypothesis.given(
    box=st.tuples(*[st.integers(0, 20)] * 2, *[st.integers(30, 60)] * 2),
    shape=st.tuples(st.integers(8, 70), st.integers(8, 70)),
    is_flipped=st.booleans(),
    is_rotated=st.booleans(),
)
def test_warp_images_matches_pillow(box, shape, is_flipped, is_rotated):
    photo, buffer = Image.open(get_sample_photo()).resize((60, 70)), torch.zeros(1, 80, 64, 3).byte()
    buffer[0, :70, :60] = torch.from_numpy(np.array(photo))
    expected = photo.resize(shape if is_rotated else shape[::-1], Image.Resampling.BILINEAR, box)
    for operation in [Image.Transpose.FLIP_LEFT_RIGHT] * is_flipped + [Image.Transpose.ROTATE_90] * is_rotated:
        expected = expected.transpose(operation)
    spans = [(*box[1::2], 70), (*box[::2][:: -1 if is_flipped else 1], 60)]
    views = Views(torch.tensor([spans]).float(), torch.arange(int(is_rotated)))
    (actual,) = warp_images(buffer, views, shape, torch.tensor([124, 116, 104]))
    errors = (actual.permute(1, 2, 0).float() - torch.from_numpy(np.array(expected))).abs()
    assert errors.max() <= MAX_LEVEL_ERROR
    assert errors.mean() < ROUNDING_ERROR  # There is no systematic offset.


@pytest.mark.parametrize("resize", ["pad", "squash"])
def test_disabled_augmentation_matches_evaluation_preprocessing(resize):
    gradient = np.linspace(0, 255, 20 * 60 * 3).reshape(20, 60, 3).astype(np.uint8)
    preprocessing = zoo.Preprocessing(48, 1.0, resize=resize)
    augmenter = Augmenter(preprocessing, Augmentation(1, flip=False))
    buffers = pad_images([augmenter.resize_to_buffer((Image.fromarray(gradient),))], augmenter.buffer_shape)
    (actual,) = augmenter.augment_batch(*buffers, [0], preprocessing.shape)
    assert (actual.float() - preprocessing.pixels(Image.fromarray(gradient))).abs().max() <= MAX_LEVEL_ERROR


def test_shift_translates_by_integer_offsets():
    impulse = np.zeros((32, 32, 3), np.uint8)
    impulse[16, 16] = 255
    augmenter = Augmenter(PREPROCESSING.override_format(resize="squash"), Augmentation(1, False, shift=0.125))
    buffers = pad_images([augmenter.resize_to_buffer((Image.fromarray(impulse),))] * 200, augmenter.buffer_shape)
    positions = (augmenter.augment_batch(*buffers, range(200), (32, 32))[:, 0] == 255).nonzero()
    assert len(positions) == 200 and positions[:, 1:].unique().tolist() == [*range(12, 21)]


@pytest.mark.parametrize(
    ("options", "expected_corners"),
    [
        ({}, {(0, 0)}),
        ({"flip": True}, {(0, 0), (0, 31)}),
        ({"upside_down": True}, {(0, 0), (31, 0)}),
        ({"turn": True}, {(0, 0), (0, 31), (31, 0), (31, 31)}),
    ],
)
def test_each_flip_and_rotation_acts_on_its_axis(options, expected_corners):
    impulse = np.zeros((32, 32, 3), np.uint8)
    impulse[0, 0] = 255
    augmentation = Augmentation(**{"min_crop": 1, "flip": False} | options)
    preprocessing = PREPROCESSING.override_format(resize="squash")
    batch = augment_file(make_tiff(impulse), preprocessing, augmentation, range(40), (32, 32))
    assert {(row, column) for _, row, column in (batch[:, 0] > 127).nonzero().tolist()} == expected_corners


def test_channel_mismatch_raises():
    with pytest.raises(zoo.ZooError, match=r"0\.tif: it has 13 channels"):
        augment_file(make_multichannel_tiff(make_random_array((8, 8, 13))), PREPROCESSING)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("size", [(200, 120), (90, 170)])
def test_center_crops_match_evaluation_preprocessing(resize, size, tmp_path):
    gradients = (Image.linear_gradient("L"), Image.radial_gradient("L"))
    for name, angle in (("a", 90), ("b", 270)):
        (tmp_path / "train" / name).mkdir(parents=True)
        image = Image.merge("RGB", (*gradients, gradients[0].rotate(angle))).resize(size)
        image.save(tmp_path / "train" / name / "0.png")
    data = zoo.ImageData(tmp_path, val_fraction=0)
    data.configure_for_model(data.labels, preprocessing := zoo.Preprocessing((64, 96)).override_format(resize=resize))
    batch = data.build_preview_dataset(keep=False).load_center_crops([0, 1], preprocessing.shape, torch.device("cpu"))
    for pixels, sample in zip(batch, data.validated.splits["train"], strict=True):
        assert (pixels.float() - preprocessing.pixels(sample)).abs().mean() < RESAMPLING_ERROR + ROUNDING_ERROR
