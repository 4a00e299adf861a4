"""Near-duplicates stay on one side of every split, and distinct images that look alike are not grouped."""

import io
import random
import sys
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from support import PHOTO_DIRECTORY, read_metrics, requires_photos, run_python, run_tiny_finetune

import zoo
from zoo.data import near_duplicates
from zoo.data.image_signature import PLAIN_RADIUS, SIGNATURE_SIZE, compute_signatures
from zoo.data.neighbor_search import ProjectionForest
from zoo.data.samples import Sample
from zoo.data.synthetic import draw_shapes


def encode_jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **{"quality": 90} | options)
    return file.getvalue()


def crop_to_fraction(image, fraction, position=0.2):
    """Keep `fraction` of each side. `position` is the fraction of the removed margin that is at the top and left."""
    start = position * (1 - fraction)
    return image.crop([side * offset for offset in (start, start + fraction) for side in image.size])


def augment_image(image):
    hue, *others = ImageOps.mirror(crop_to_fraction(image, 0.85)).convert("HSV").split()
    shifted = Image.merge("HSV", (hue.point(lambda value: (value + 8) % 256), *others)).convert("RGB")
    return ImageEnhance.Brightness(shifted).enhance(0.8)


def letterbox_image(image, color="black"):
    return ImageOps.expand(image, (0, image.height // 5), color)


COPIERS = {
    "comment": lambda image: encode_jpeg(image, comment="copy"),
    "quality": lambda image: encode_jpeg(image, quality=50),
    "resize": lambda image: encode_jpeg(image.resize((200, 100))),
    "brighten": lambda image: encode_jpeg(ImageEnhance.Brightness(image).enhance(1.2)),
    "darken": lambda image: encode_jpeg(ImageEnhance.Brightness(image).enhance(0.7)),
    "flip": lambda image: encode_jpeg(ImageOps.mirror(image)),
    "quarter_turn": lambda image: encode_jpeg(image.transpose(Image.Transpose.ROTATE_90)),
    "rotate": lambda image: encode_jpeg(image.rotate(4)),
    "crop": lambda image: encode_jpeg(ImageOps.crop(image, image.height // 32)),
    "large_crop": lambda image: encode_jpeg(crop_to_fraction(image, 0.8)),
    "center_square": lambda image: encode_jpeg(ImageOps.crop(image, (image.width // 8, 0))),
    "grayscale": lambda image: encode_jpeg(image.convert("L")),
    "letterbox": lambda image: encode_jpeg(letterbox_image(image)),
    "white_letterbox": lambda image: encode_jpeg(letterbox_image(image, "white").transpose(Image.Transpose.TRANSPOSE)),
    "combination": lambda image: encode_jpeg(augment_image(image)),
}


def draw_scene(seed):
    """Draw a synthetic substitute for a photo: overlapping discs of many sizes and colors."""
    generator, image = random.Random(seed), Image.new("RGB", (128, 128), "gray")
    for index in range(60):
        center, color = [generator.uniform(0, 128) for _ in "xy"], tuple(generator.randrange(220) for _ in "rgb")
        ImageDraw.Draw(image).circle(center, 300 / (index + 6) + 3, color)
    return image


def draw_part(seed, max_shift):
    """Draw a nut on a conveyor belt, whose texture is the same in every image, and add sensor noise."""
    texture = np.random.default_rng(0).integers(40, 110, (12, 12), np.uint8)
    image, generator = Image.fromarray(texture).resize((96, 96)).convert("RGB"), np.random.default_rng(seed)
    x, y = 48 + generator.uniform(-max_shift, max_shift, 2)
    ImageDraw.Draw(image).regular_polygon((x, y, 22), 6, generator.uniform(0, 60), (190, 190, 200))
    ImageDraw.Draw(image).circle((x, y), 8, (30, 30, 30))
    return Image.fromarray((image + generator.normal(0, 3, (96, 96, 3))).clip(0, 255).astype(np.uint8))


def write_scenes(directory, seeds, copiers=(), with_original=True):
    """Write each scene as SEED-original.jpg and SEED-COPIER.jpg, in one of two classes."""
    for seed in seeds:
        (class_directory := directory / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        encoders = {"original": encode_jpeg} if with_original else {}
        for name, encode in (encoders | {name: COPIERS[name] for name in copiers}).items():
            (class_directory / f"{seed}-{name}.jpg").write_bytes(encode(draw_scene(seed)))
    return directory


def get_seed(name):
    return int(name.rpartition("/")[2].partition("-")[0])


def get_seeds(data, split):
    return {get_seed(sample.name) for sample in data.validated.splits[split]}


def find_groups(source):
    return [group for groups in zoo.inspect(source)["duplicates"].values() for group in groups]


@pytest.mark.parametrize("copier", COPIERS)
def test_inspect_groups_each_copy_with_its_original(copier, tmp_path):
    groups = find_groups(write_scenes(tmp_path, range(20), [copier]))
    assert sorted([get_seed(name) for name in group] for group in groups) == [[seed, seed] for seed in range(20)]


def test_holdout_and_folds_never_divide_near_duplicates(tmp_path):
    write_scenes(tmp_path, range(20), ["comment", "combination", "grayscale"])
    holdout, folds = zoo.ImageData(tmp_path), [zoo.ImageData(tmp_path, fold=(number, 3)) for number in (1, 2, 3)]
    for data in (holdout, *folds):
        assert not get_seeds(data, "val") & get_seeds(data, "train")
    assert Counter(sample.label for sample in holdout.validated.splits["val"]) == {"a": 8, "b": 8}
    assert sorted(seed for data in folds for seed in get_seeds(data, "val")) == list(range(20))


def test_copies_with_different_labels_are_held_out_together():
    """The label is the rotation, so every image has near-duplicates in the other classes."""
    angles = (0, 90, 180, 270)
    data = zoo.ImageData([(draw_scene(seed).rotate(angle), f"by {angle}") for seed in range(20) for angle in angles])
    counts = Counter(sample.label for sample in data.validated.splits["val"])
    assert len(counts) == 4 and len(set(counts.values())) == 1


def test_roboflow_siblings_are_grouped_by_name_within_a_class(tmp_path):
    for seed in range(36):
        (directory := tmp_path / "ab"[seed // 18]).mkdir(exist_ok=True)
        draw_scene(seed).save(directory / f"{seed % 6}-photo_jpg.rf.{seed:032x}.jpg")
    groups = find_groups(tmp_path)
    assert len(groups) == 12 and all(len({name.split(".rf.")[0] for name in group}) == 1 for group in groups)
    splits = zoo.ImageData(tmp_path).validated.splits
    train, val = ({sample.name.split(".rf.")[0] for sample in splits[name]} for name in ("train", "val"))
    assert len(val) == 2 and not train & val


@pytest.mark.parametrize(
    "draw_image",
    [
        lambda seed: draw_part(seed, 1.5),
        lambda seed: draw_part(seed, 10),
        lambda seed: draw_part(seed, 25),
        lambda seed: Image.new("RGB", (32, 32), (seed, 0, 0)),
        lambda seed: Image.fromarray(np.random.default_rng(seed).integers(60, size=(48, 48, 3), dtype=np.uint8)),
    ],
    ids=["fixed_part", "shifted_part", "scattered_part", "solid", "noise"],
)
@pytest.mark.parametrize("count", [24, 200])
def test_similar_images_do_not_collapse(draw_image, count):
    groups = find_groups([(draw_image(seed), "ab"[seed % 2]) for seed in range(count)])
    assert sum(len(group) - 1 for group in groups) <= 0.1 * count and max(map(len, groups), default=0) <= 4


def test_different_crops_are_grouped_without_their_original():
    crops = [crop_to_fraction(draw_scene(seed), 0.85, position) for position in (0.1, 0.8) for seed in range(20)]
    groups = find_groups([(crop, "a") for crop in crops])
    assert sorted([int(name.split()[1]) % 20 for name in group] for group in groups) == [[n, n] for n in range(20)]


def test_reencoded_copies_are_found_under_a_fixed_camera():
    parts = [draw_part(seed, 10) for seed in range(100)]
    files = [*map(encode_jpeg, parts), *(encode_jpeg(part, quality=70) for part in parts[:20])]
    groups = find_groups([(content, "a") for content in files])
    indices = [{int(name.split()[1]) for name in group} for group in groups]
    assert all(any({index, index + 100} <= group for group in indices) for index in range(20))
    assert sum(map(len, indices)) <= 2 * 20 + 2  # Two parts can have the same pose by chance.


def test_groups_do_not_depend_on_the_order_of_the_images():
    files = [encode(draw_scene(seed)) for seed in range(150) for encode in (encode_jpeg, COPIERS["combination"])]

    def find_content_groups(contents):
        images = zoo.ImageData([(content, "a") for content in contents]).validated.images
        return {(split, meta.digest, meta.group_digest) for split in images for _, meta in images[split]}

    assert find_content_groups(files) == find_content_groups(files[::-1])


def test_drawn_shapes_are_distinct(tmp_path):
    assert not find_groups(draw_shapes(tmp_path, per_class=100, size=48))


def test_gradual_change_is_not_chained_into_one_group():
    first, last = draw_scene(0), draw_scene(1)
    groups = find_groups([(Image.blend(first, last, step / 99), "ab"[step % 2]) for step in range(100)])
    assert max(map(len, groups), default=0) <= near_duplicates.MAX_GROUP_SIZE


@requires_photos
def test_both_error_rates_on_real_photos():
    images = [Image.open(path).convert("RGB") for path in sorted(PHOTO_DIRECTORY.glob("imagenet-val/*/*"))[::5]]
    copiers = list(COPIERS.values())
    copies = [copiers[index % len(copiers)](image) for index, image in enumerate(images)]
    groups = find_groups([(content, "a") for content in (*map(encode_jpeg, images), *copies)])
    assert all(len({int(name.split()[1]) % len(images) for name in group}) == 1 for group in groups)
    assert len(groups) >= 0.95 * len(images)
    groups = find_groups(PHOTO_DIRECTORY / "grocery" / "val")
    assert sum(map(len, groups)) < 0.06 * 858 and max(map(len, groups), default=0) < 10
    assert all(len({name.rpartition("/")[0] for name in group}) == 1 for group in groups)


def test_search_compares_a_linear_number_of_pairs_and_finds_the_copies(monkeypatch):
    pair_counts, iter_blocks = [], ProjectionForest.iter_blocks

    def count_pairs(forest, queries):
        for rows, columns, squared in iter_blocks(forest, queries):
            pair_counts[-1] += squared.size
            yield rows, columns, squared

    monkeypatch.setattr(ProjectionForest, "iter_blocks", count_pairs)
    for count in (1000, 4000):
        pair_counts.append(0)
        generator = np.random.default_rng(0)
        originals = generator.integers(-40, 40, (count, SIGNATURE_SIZE), np.int8)
        signatures = np.concatenate([originals, originals + generator.integers(-3, 4, originals.shape, np.int8)])
        signatures[:, -1] = PLAIN_RADIUS
        samples = [Sample(str(index), "a", "") for index in range(2 * count)]
        group_ids, _ = near_duplicates.group_near_duplicates(samples, range(2 * count), signatures, [])
        assert group_ids == 2 * list(range(count))
    assert pair_counts[1] <= 4.1 * pair_counts[0]
    queries = np.concatenate([signatures[count:], generator.integers(-40, 40, originals.shape, np.int8)])
    assert near_duplicates.match_signatures(queries, signatures[:count]).tolist() == [True] * count + [False] * count


def test_pixels_cannot_be_decoded_linearly_from_signatures():
    """Linear regression recovers a thumbnail from any projection of it, but not from a signature."""
    thumbnails = np.stack([draw_scene(seed).resize((32, 32)) for seed in range(600)])
    blocks = thumbnails.mean(3).reshape(-1, 4, 8, 4, 8).mean((2, 4)).reshape(-1, 16)
    blocks -= blocks.mean(1, keepdims=True)

    def compute_r2(features):
        weights = np.linalg.lstsq(features[:400], blocks[:400])[0]
        return 1 - ((features[400:] @ weights - blocks[400:]) ** 2).sum() / (blocks[400:] ** 2).sum()

    assert compute_r2(blocks @ np.random.default_rng(0).normal(size=(16, SIGNATURE_SIZE))) > 0.99
    assert compute_r2(compute_signatures(list(thumbnails)).astype(float)) < 0.1


def test_copies_across_predefined_splits_are_counted_and_excluded(tmp_path):
    data = tmp_path / "data"
    write_scenes(data / "train", range(12))
    for split, seeds in (("val", range(12, 16)), ("test", range(16, 20))):
        write_scenes(data / split, seeds)
    write_scenes(data / "val", [0, 1], ["combination"], with_original=False)
    write_scenes(data / "test", [2], ["flip"], with_original=False)
    assert sorted(get_seed(group[0]) for group in zoo.inspect(data)["duplicates"]["across_splits"]) == [0, 1, 2]
    model = run_tiny_finetune(data, tmp_path / "run", mode="head")
    run = read_metrics(tmp_path / "run")
    results = (run, zoo.evaluate(data, model), run["test"], zoo.evaluate(data, model, "test"))
    assert [(result["samples"], result["set_aside"]) for result in results] == [(4, 2), (4, 2), (4, 1), (4, 1)]


@pytest.mark.parametrize("copier", ["resize", "letterbox"])
def test_published_record_recognizes_copies_in_evaluate_and_finetune(copier, tmp_path):
    originals = write_scenes(tmp_path / "originals", range(20))
    copies = write_scenes(tmp_path / "copies" / "train", range(20), [copier], with_original=False).parent
    model = run_tiny_finetune(originals, tmp_path / "run", mode="head")
    (published := tmp_path / "published").mkdir()
    for name, content in model.push_to_hub("me/mine", dry_run=True).files.items():
        assert b"-original" not in content
        (published / name).write_bytes(content)
    metrics = zoo.evaluate(copies, published)
    assert (metrics["samples"], metrics["set_aside"]) == (4, 16)
    data, expected = zoo.ImageData(copies, seed=3), get_seeds(zoo.ImageData(originals), "val")
    assert get_seeds(zoo.ImageData(copies, seed=3), "val") != expected
    data.configure_for_model(model.labels, model.transform, zoo.load(published).spec.trained_on)
    assert get_seeds(data, "val") == expected


@pytest.mark.parametrize("has_val_split", [False, True])
def test_checkpoint_of_format_3_keeps_its_split(has_val_split, tmp_path, monkeypatch):
    write_scenes(tmp_path / "train", range(12), ["quality"])
    if has_val_split:
        write_scenes(tmp_path / "val", range(8, 16), ["flip"], with_original=False)
    with monkeypatch.context() as patch:  # Format 3 grouped only identical files.
        patch.setattr("zoo.data.scan_cache.mark_duplicates", lambda scanned: scanned)
        original = zoo.ImageData(tmp_path)
        state = {key: original.split_manager.state_dict()[key] for key in ("training", "val")}
    assert get_seeds(original, "val") & get_seeds(original, "train")
    for _ in range(2):  # The resumed run's own checkpoint keeps the split too.
        resumed = zoo.ImageData(tmp_path)
        assert resumed.validated.splits != original.validated.splits
        resumed.split_manager.load_state_dict(state)
        assert resumed.validated.splits == original.validated.splits
        assert resumed.validated.compute_fingerprint() == original.validated.compute_fingerprint()
        state = resumed.split_manager.state_dict()


TWO_RANK_PROGRAM = """
import os, sys
import torch.distributed as dist
from zoo.data.samples import Sample
from zoo.data.scan import mark_duplicates, scan_splits

store, *paths = sys.argv[1:]
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
images = mark_duplicates(scan_splits({"": [Sample(path, "a", path) for path in paths]}, decode=True))[""]
os.write(1, b"%x\\n" % sum(image.metadata.group_digest for image in images))
dist.destroy_process_group()
os._exit(0) if rank else os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The second rank is forked.")
def test_two_ranks_find_the_groups_of_one_process(tmp_path):
    directory = write_scenes(tmp_path / "data", range(150), ["combination"])  # Enough for a batch on each rank.
    images = [image for split in zoo.ImageData(directory).validated.images.values() for image in split]
    assert len({image.metadata.group_digest for image in images}) < 160
    output = run_python("-c", TWO_RANK_PROGRAM, tmp_path / "store", *directory.glob("*/*")).stdout
    assert output.splitlines()[-2:] == 2 * [f"{sum(image.metadata.group_digest for image in images):x}"]
