"""Fitting of the intensity scales, channel count and normalization statistics to a dataset."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
from image_files import (
    encode_image,
    make_constant_array,
    make_dataset,
    make_multichannel_tiff,
    make_random_array,
    make_tiff,
)
from PIL import Image

import zoo
from zoo.data.preprocessing import to_rgb_image
from zoo.data.statistics import MAX_SAMPLED_IMAGES, fit_preprocessing

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
UNCROPPED = zoo.Preprocessing(size=32, crop_pct=1)
CHANNEL_MAXIMA = 10.0 ** np.linspace(-3, 6, 13)


def fit_files(files, initial=UNCROPPED):
    return fit_preprocessing(initial, *make_dataset(files))


def make_grayscale_arrays(low, high, dtype="u2", count=4):
    return [make_random_array((32, 32), low, high, dtype, seed) for seed in range(count)]


def make_13_channel_files(count=4):
    return [
        make_multichannel_tiff(make_random_array((32, 32, 13), 0, CHANNEL_MAXIMA, "f4", seed)) for seed in range(count)
    ]


@pytest.mark.parametrize("white", [4095, 65_535])
def test_dark_and_bright_images_match_their_8_bit_copies(white):
    arrays = make_grayscale_arrays(0, white // 4) + make_grayscale_arrays(0, white)
    copies = [Image.fromarray((array * (255 / white)).round().astype("u1")) for array in arrays]
    files = [encode_image(Image.fromarray(array), "PNG") for array in arrays]
    preprocessing = fit_files(files)
    for file, copy in zip(files, copies, strict=True):
        assert torch.equal(preprocessing(file), UNCROPPED(copy))


def test_adjacent_values_map_to_the_same_level():
    files = [make_tiff(make_constant_array([value])[..., 0]) for value in (1023, 1024, 4000)]
    assert [fit_files(files).pixels(file).max() for file in files] == [64, 64, 249]


def test_scale_ignores_hot_pixels_and_an_outlier_image():
    arrays = make_grayscale_arrays(0, 4000, count=120)
    for array in arrays:
        array[3, 4:7] = 65_535
    arrays[0][:] = 60_000
    assert fit_files(list(map(make_tiff, arrays))).integer_scale == ((0, 4095),)


def test_sparse_pixels_on_a_zero_background_keep_their_intensity():
    arrays = np.zeros((2, 32, 32), "u2")
    arrays[:, 5, 5] = 1000, 4000
    files = list(map(make_tiff, arrays))
    assert [fit_files(files).pixels(file).max() for file in files] == [62, 249]


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1024, 3000, "i2"),
        (-100, 100, "i1"),
        (29_000, 31_000, "u2"),
        (0, 3e9, "u4"),
        (280, 310, "f4"),
        (-30, -5, "f2"),
        (0, 1e-6, "f8"),
    ],
)
def test_any_value_range_is_scaled_to_uint8(low, high, dtype):
    arrays = make_grayscale_arrays(low, high, dtype)
    files = list(map(make_tiff, arrays))
    expected = (arrays[0].astype(float) - low) * 255 / (high - low)
    assert np.abs(fit_files(files).pixels(files[0])[0].numpy() - expected).max() < 4


@pytest.mark.parametrize("no_data", [np.nan, -np.inf, -3.4e38, -9999])
def test_no_data_values_are_black_and_do_not_affect_the_scale(no_data):
    arrays = make_grayscale_arrays(0, 1, "f4")
    arrays[0][:16] = arrays[1][:] = no_data
    files = [make_tiff(array, extratags=[(42113, "s", 0, "-9999")]) for array in arrays]
    assert fit_files(files).float_scale == ((0, 1),)
    assert not fit_files(files).pixels(files[0])[:, :16].any()


@pytest.mark.parametrize("value", [0, -5, 7, np.nan])
def test_constant_dataset_gets_a_finite_scale(value):
    file = make_multichannel_tiff(make_constant_array([value] * 5, "f4"))
    assert fit_files([file])(file).isfinite().all()


def test_uint8_uint16_and_float_images_are_scaled_consistently():
    pixels = make_random_array((32, 32), high=100)
    files = [make_tiff(pixels), make_tiff(pixels * np.uint16(257)), make_tiff(pixels / np.float32(255))]
    for file in files:
        assert (fit_files(files).pixels(file).numpy() == pixels).all()


def test_floats_and_integers_of_the_same_magnitude_use_one_scale():
    files = [make_tiff(make_grayscale_arrays(0, 4000)[0]), make_tiff(make_grayscale_arrays(0, 500, "f4")[0])]
    assert fit_files(files).float_scale == fit_files(files).integer_scale == ((0, 4095),)
    assert torch.equal(fit_files(files[:1]).pixels(files[1]), fit_files(files).pixels(files[1]))
    with pytest.raises(zoo.ZooError, match=r"floats up to 0\.99.*up to 4095"):
        fit_files(files[:1]).pixels(make_tiff(make_grayscale_arrays(0, 1, "f4")[0]))


def test_three_channels_use_one_scale_unless_their_ranges_differ_widely():
    rgb_file = make_multichannel_tiff(make_random_array((32, 32, 3), 0, (4000, 2000, 1000), "u2"), photometric="rgb")
    assert fit_files([rgb_file]).integer_scale == ((0, 4095),)
    mixed_range_file = make_multichannel_tiff(make_random_array((32, 32, 3), 0, (4000, 1, 250), "f4"))
    assert fit_files([mixed_range_file]).float_scale == ((0, 4095), (0, 1), (0, 255))


def test_multichannel_images_get_per_channel_scales_and_statistics():
    files = make_13_channel_files()
    preprocessing = fit_files(files)
    batch = torch.stack([preprocessing(file) for file in files])
    assert batch.shape == (4, 13, 32, 32)
    assert batch.mean((0, 2, 3)).abs().max() < 0.1
    assert (batch.std((0, 2, 3)) - 1).abs().max() < 0.1
    assert preprocessing.pixels(files[0]).amax((1, 2)).min() > 127


def test_each_channel_is_padded_with_its_mean():
    preprocessing = fit_files(make_13_channel_files()).override_format(resize="pad")
    assert preprocessing(make_multichannel_tiff(np.zeros((8, 32, 13), "f4")))[:, 0, 0].abs().max() < 0.02


def test_channel_count_follows_the_majority_of_images():
    infrared = make_multichannel_tiff(make_random_array((32, 32, 4)), photometric="rgb", extrasamples=["unspecified"])
    photo = encode_image(Image.new("RGB", (32, 32)), "JPEG")
    samples, infos = make_dataset([infrared] * 10 + [photo])
    four_channels = fit_preprocessing(UNCROPPED, samples, infos)
    assert (len(four_channels.mean), four_channels.integer_scale) == (4, ())
    assert [bool(four_channels.describe_mismatch(info)) for info in infos] == [False] * 10 + [True]
    assert fit_files([infrared, infrared, photo]) == fit_files([photo], initial=four_channels) == UNCROPPED


def test_three_tiff_pages_become_channels_only_after_fitting():
    pages = make_random_array((3, 32, 32))
    file = make_tiff(pages, imagej=True, metadata={"axes": "CYX"})
    assert (UNCROPPED.pixels(file).numpy() == pages[0]).all()
    assert (fit_files([file]).pixels(file).numpy() == pages).all()


def test_refitting_keeps_a_compatible_scale():
    fitted = fit_files(list(map(make_tiff, make_grayscale_arrays(0, 4000))))
    assert fit_files(list(map(make_tiff, make_grayscale_arrays(0, 1500))), fitted) == fitted
    assert fit_files(list(map(make_tiff, make_grayscale_arrays(0, 60_000))), fitted).integer_scale == ((0, 65_535),)
    assert fit_files(list(map(make_tiff, make_grayscale_arrays(0, 250))), fitted).integer_scale == ((0, 255),)
    multichannel = fit_files(make_13_channel_files())
    assert fit_files(make_13_channel_files(2), multichannel) == multichannel
    assert multichannel.override_format(channels=3).float_scale == ()


def test_8_bit_images_are_not_read_and_change_nothing():
    samples, infos = make_dataset(
        [make_tiff(make_random_array((8, 8))), encode_image(Image.new("RGBA", (8, 8)), "PNG")]
    )
    reads = []
    samples = [sample._replace(origin=lambda: reads.append(1)) for sample in samples]
    for initial in (
        UNCROPPED,
        UNCROPPED.override_format(channels=1),
        fit_files(list(map(make_tiff, make_grayscale_arrays(0, 4000)))),
    ):
        assert fit_preprocessing(initial, samples, infos) is initial
    assert not reads


def test_large_dataset_is_subsampled_by_digest():
    files = [make_tiff(make_random_array((4, 4), 0, 10 * seed, "f4", seed)) for seed in range(MAX_SAMPLED_IMAGES + 100)]
    digests, reads = list(range(len(files))), []
    samples, infos = make_dataset(files)
    counting_samples = [s._replace(origin=lambda s=s: reads.append(1) or s.read_bytes()) for s in samples]
    result = fit_preprocessing(UNCROPPED.override_format(channels=1), counting_samples, infos, digests)
    assert len(reads) == MAX_SAMPLED_IMAGES
    assert fit_preprocessing(UNCROPPED.override_format(channels=1), *make_dataset(files[::-1]), digests[::-1]) == result


@hypothesis.given(
    count=st.sampled_from([2, 3, 5]),
    # With 64 bits, a span can be so small that 255 / span overflows.
    low=st.floats(-1e6, 1e6, width=32),
    span=st.floats(0, 1e6, width=32),
    dtype=st.sampled_from(["i4", "f4", "f8"]),
)
def test_fit_is_idempotent_order_independent_and_round_trips_through_json(count, low, span, dtype):
    arrays = [make_random_array((32, 32, count), low, low + span / (n + 1), dtype, n) for n in range(3)]
    files = list(map(make_multichannel_tiff, arrays))
    result = fit_files(files)
    assert fit_files(files[::-1]) == fit_files(files, result) == result

    stored = json.loads(json.dumps(asdict(result)))
    assert zoo.Preprocessing(**stored) == result
    black, white = np.array(stored["integer_scale" if dtype == "i4" else "float_scale"]).T
    expected = np.clip((arrays[0] - black) * (255 / (white - black)), 0, 255).round()
    assert (result.pixels(files[0]).permute(1, 2, 0).numpy() == expected).all()

    cfg, extra_fields = json.loads(json.dumps([result.to_timm(), result.get_extra_fields()]))
    timm.models.PretrainedCfg(**cfg)
    assert zoo.Preprocessing.from_timm(cfg, **extra_fields) == result


@pytest.mark.parametrize("scale", [[0, 4095], [[5, 5]], [[0, float("nan")]], [[0, 1], [0, 2]]])
def test_invalid_scale_raises(scale):
    with pytest.raises(zoo.ZooError, match="integer_scale"):
        zoo.Preprocessing(integer_scale=scale)


@pytest.mark.parametrize(("count", "displayed_channels"), [(1, [0] * 3), (2, [0] * 3), (13, [0, 1, 2])])
def test_to_rgb_image_accepts_any_channel_count(count, displayed_channels):
    pixels = make_random_array((count, 4, 6))
    assert (np.asarray(to_rgb_image(torch.tensor(pixels))) == np.dstack(pixels[displayed_channels])).all()
