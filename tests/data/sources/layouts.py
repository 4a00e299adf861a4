"""Small datasets in common layouts.

Each builder returns the source and the expected fields of `zoo.inspect`, or {"error": message pattern}.
"""

# ruff: noqa: E731
import itertools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
from data.sources.building import get_label
from PIL import Image

LAYOUTS = []
PETS = ["cat", "dog"]
_seeds = itertools.count()


def register_layout(build):
    LAYOUTS.append(build)
    return build


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(next(_seeds)).integers(256, size=(40, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def write_classes(directory, image_count, names=PETS):
    for name, index in itertools.product(names, range(image_count)):
        write_image(directory / name / f"{index}.jpg")


def write_table(path, header, format_row, image_pattern="{}.jpg", count=12):
    """Write `count` images and their table. `format_row(n)` is the line of the image `image_pattern.format(n)`."""
    for index in range(count):
        write_image(path.parent / image_pattern.format(index))
    path.write_text("\n".join([header] * bool(header) + [format_row(n) for n in range(count)]) + "\n")
    return path


def describe_single_label(labels=PETS, **splits):
    return {"task": "single", "labels": labels, "splits": splits}


@register_layout
def build_split_name_variants(root):
    write_classes(root / "training_set", 6)
    write_classes(root / "test_set", 3)
    return root, describe_single_label(train=12, test=6)


@register_layout
def build_unlabeled_test_directory(root):
    write_classes(root / "train", 6)
    write_classes(root / "test", 4, ["unknown"])
    return root, describe_single_label(train=12)


@register_layout
def build_flat_validation_with_list(root):
    write_classes(root / "train", 6)
    format_row = lambda n: f"v{n}.jpg\t{get_label(n)}\t0\t0\t39\t39"
    write_table(root / "val/val_annotations.txt", "", format_row, "images/v{}.jpg", 4)
    return root, describe_single_label(train=12, val=4)


@register_layout
def build_boolean_split_column(root):
    format_row = lambda n: f"{n}.jpg,{get_label(n)},{n >= 8}"
    return write_table(root / "a.csv", "path,label,is_valid", format_row), describe_single_label(train=8, val=4)


@register_layout
def build_nonstandard_split_column(root):
    format_row = lambda n: f"{n}.jpg,{get_label(n)},{'test' if n >= 8 else 'train'}"
    return write_table(root / "a.csv", "path,label,stage", format_row), describe_single_label(train=8, test=4)


@register_layout
def build_metadata_with_batch_directories(root):
    for index in range(12):
        write_image(root / f"batch{index // 6}/{index}.jpg")
    rows = ({"file_name": f"batch{n // 6}/{n}.jpg", "label": get_label(n)} for n in range(12))
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root, describe_single_label(all=12)


@register_layout
def build_ids_without_suffix(root):
    path = write_table(root / "labels.csv", "id,breed", lambda n: f"a{n},{get_label(n)}", "train/a{}.jpg")
    return path, describe_single_label(all=12)


@register_layout
def build_competition_root(root):
    write_table(root / "train.csv", "image_id,label", lambda n: f"{n}.jpg,{get_label(n)}", "train_images/{}.jpg")
    format_row = lambda n: f"t{n}.jpg,cat"
    write_table(root / "sample_submission.csv", "image_id,label", format_row, "test_images/t{}.jpg", 3)
    return root, describe_single_label(train=12)


@register_layout
def build_space_separated_list(root):
    path = write_table(root / "list.txt", "", lambda n: f"my photos/{n}.jpg {n % 2}", "my photos/{}.jpg")
    return path, describe_single_label(["0", "1"], all=12)


@register_layout
def build_one_hot_columns(root):
    format_row = lambda n: f"{n}.jpg, {1 - n % 2}, {n % 2}"
    return write_table(root / "_classes.csv", "filename, cat, dog", format_row), describe_single_label(all=12)


@register_layout
def build_multi_hot_columns(root):
    path = write_table(root / "a.csv", "filename,cat,dog", lambda n: f"{n}.jpg,{n % 2},{n // 2 % 2}")
    return path, describe_single_label(all=12) | {"task": "multi"}


@register_layout
def build_multilabel_column(root):
    format_row = lambda n: f"{n}.jpg,{('cat', 'dog', 'cat dog')[n % 3]}"
    return write_table(root / "a.csv", "image,tags", format_row), describe_single_label(all=12) | {"task": "multi"}


@register_layout
def build_regression_column(root):
    path = write_table(root / "a.csv", "image,age", lambda n: f"{n}.jpg,{20 + 1.37 * n:.2f}", count=40)
    return path, {"task": "regression", "labels": ["age"], "splits": {"all": 40}}


@register_layout
def build_numeric_label_variants(root):
    format_row = lambda n: f"{n}.jpg,{('0', '1', '0.0', '1.0')[n % 4]}"
    return write_table(root / "a.csv", "path,label", format_row), describe_single_label(["0", "1"], all=12)


@register_layout
def build_numeric_class_order(root):
    write_classes(root, 2, names := [str(n) for n in range(12)])
    return root, describe_single_label(names, all=24)


@register_layout
def build_spreadsheet_missing_value(root):
    format_row = lambda n: f"{n}.jpg,{'#N/A' if n == 5 else get_label(n)}"
    return write_table(root / "a.csv", "path,label", format_row), {"error": "#N/A"}


@register_layout
def build_table_without_labels(root):
    return write_table(root / "a.csv", "id,path", lambda n: f"{n},{n}.jpg"), {"error": "label"}


@register_layout
def build_duplicate_class_directories(root):
    write_classes(root, 4, ["cat", "dog", "dog "])
    return root, {"error": "dog"}


@register_layout
def build_repository_root(root):
    write_image(root / "doc/overview.jpg")
    format_row = lambda n: f"images/{n}.jpg,{get_label(n)}"
    write_table(root / "src/data/labels.csv", "path,label", format_row, "images/{}.jpg")
    return root, describe_single_label(all=12)


@register_layout
def build_symlink_to_parent(root):
    write_classes(root, 6)
    (root / "cat/up").symlink_to("..")
    return root, describe_single_label(all=12)


@register_layout
def build_zip_archive(root):
    write_classes(root / "unpacked/pets", 6)
    return Path(shutil.make_archive(root / "pets", "zip", root / "unpacked")), describe_single_label(all=12)


@register_layout
def build_tar_shards(root):
    for shard in range(2):
        with tarfile.open(root / f"train-{shard:04d}.tar", "w") as archive:
            for index in range(6 * shard, 6 * shard + 6):
                image = write_image(root / f".unpacked/{index}.jpg")
                image.with_suffix(".cls").write_text(str(index % 2))
                for part in (image, image.with_suffix(".cls")):
                    archive.add(part, part.name)
    return root, describe_single_label(["0", "1"], train=12)
