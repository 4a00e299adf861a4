"""`zoo.ImageData`: sources, splits and batches."""

import shutil
from collections import Counter

import pytest
import torch
from image_files import write_images

import zoo
from zoo.data.dataloader import EvaluationBatchSampler, TrainingBatchSampler
from zoo.data.scan import get_image_keys
from zoo.data.synthetic import draw_shapes
from zoo.data.training_record import TrainingRecord
from zoo.training import defaults

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


def read_val_images(data):
    return {sample.read_bytes() for sample in data.validated.splits["val"]}


def test_holdout_is_seeded_stratified_and_keeps_duplicates_together(shapes_directory, tmp_path):
    root = shutil.copytree(shapes_directory, tmp_path / "data")
    write_images(root, "singleton/only.png")
    for path in list(root.glob("circle/*")):
        shutil.copy(path, path.with_stem(path.stem + " copy"))
    modules = [zoo.ImageData(root, seed=seed) for seed in (0, 0, 1)]
    assert read_val_images(modules[0]) == read_val_images(modules[1]) != read_val_images(modules[2])
    for data in modules:
        assert Counter(s.label for s in data.validated.splits["val"]) == {"circle": 4, "square": 2, "triangle": 2}
        assert not read_val_images(data) & {sample.read_bytes() for sample in data.validated.splits["train"]}


def make_ppm_samples(count):
    """Make (image, label) pairs whose bytes do not depend on the version of an encoder."""
    return [(b"P6 1 1 255 " + bytes([index, 0, 0]), "ab"[index % 2]) for index in range(count)]


def test_holdout_and_fingerprint_match_those_of_existing_checkpoints():
    data = zoo.ImageData(make_ppm_samples(20), seed=1)
    assert [sample.name for sample in data.validated.splits["val"]] == ["row 6", "row 9", "row 11", "row 12"]
    expected = "0d3feadcdb3c3d9341095871ae533289cb9620c8e0bb2f25793fe1ed33031095"
    assert data.split_manager.state_dict()["training"] == expected


def test_holdout_selects_the_previous_holdout_first():
    previous, unrelated, continued = (zoo.ImageData(make_ppm_samples(20), seed=seed) for seed in (0, 1, 1))
    images = previous.validated.images
    record = TrainingRecord(get_image_keys(images["train"][:1]), get_image_keys(images["val"]))
    continued.configure_for_model(continued.labels, zoo.Preprocessing(), record)
    assert read_val_images(continued) == read_val_images(previous) != read_val_images(unrelated)


def test_resume_allows_removed_but_not_added_validation_images():
    samples = make_ppm_samples(10)

    def build_split_manager(val_count):
        return zoo.ImageData({"train": samples[:6], "val": samples[6 : 6 + val_count]}).split_manager

    state = build_split_manager(3).state_dict()
    build_split_manager(2).load_state_dict(state)
    with pytest.raises(zoo.ZooError, match="Cannot resume"):
        build_split_manager(4).load_state_dict(state)


def test_leaks_and_unreadable_files_are_detected(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/2.png", "val/b/3.png")
    shutil.copy(tmp_path / "train/b/2.png", tmp_path / "val/b/4.png")
    (tmp_path / "train/a/broken.jpg").write_text("not an image")
    validated = zoo.ImageData(tmp_path).validated
    assert validated.leaks == [["train/b/2.png", "val/b/4.png"]]
    assert list(validated.unreadable) == ["train/a/broken.jpg"]
    assert len(validated.splits["train"]) == 2


def test_balance_samples_classes_equally(tmp_path):
    write_images(tmp_path, *(f"common/{n}.png" for n in range(190)), *(f"rare/{n}.png" for n in range(10)))
    targets = {}
    for balance in (False, True):
        data = zoo.ImageData(tmp_path, batch_size=20, val_fraction=0, balance=balance, workers=0)
        data.configure_for_model(data.labels, zoo.Preprocessing(size=32))
        targets[balance] = torch.cat([y for _, y in data.train_dataloader()]).tolist()
    assert Counter(targets[False]) == {0: 190, 1: 10}
    assert len(targets[True]) == 200 and 80 < targets[True].count(1) < 120


@pytest.mark.parametrize("policy", [None, "rand-m9-mstd0.5"])
def test_batches_are_independent_of_workers_and_cache(policy, tmp_path):
    shapes = draw_shapes(tmp_path / "shapes", per_class=8, size=160)

    def load_two_epochs(delete_source=False, **options):
        augmentation = zoo.Augmentation(randaugment=policy, turn=True)
        data = zoo.ImageData(shapes, 8, val_fraction=0, augmentation=augmentation, **options)
        data.configure_for_model(data.labels, zoo.Preprocessing(size=128))
        first_epoch = list(loader := data.train_dataloader())
        if delete_source:
            shutil.rmtree(shapes)
        return first_epoch + list(loader)

    uncached = load_two_epochs(workers=0, cache_mb=0)
    torch.testing.assert_close(load_two_epochs(workers=0, cache_mb=1), uncached)  # 13 of the 24 images fit.
    torch.testing.assert_close(load_two_epochs(workers=1, delete_source=True), uncached)


@hypothesis.given(
    count=st.integers(1, 200),
    extra_size=st.integers(0, 40),
    rank_count=st.integers(1, 4),
    accumulation=st.integers(1, 3),
)
def test_ranks_partition_the_single_process_batches(count, extra_size, rank_count, accumulation):
    def build_sampler(rank, world_size, accumulation_steps):
        size = 2 * rank_count * accumulation + extra_size
        return TrainingBatchSampler(count, size, lambda epoch: 32, 0, None, rank, world_size, accumulation_steps)

    samplers = [build_sampler(rank, rank_count, accumulation) for rank in range(rank_count)]
    micro_batches = [batch for step in zip(*samplers, strict=True) for batch in step]
    assert min(len(micro_batch.indices) for micro_batch in micro_batches) >= 2
    if count >= 2 * rank_count * accumulation:
        for field in ("indices", "seeds"):
            expected = [value for batch in build_sampler(0, 1, 1) for value in getattr(batch, field)]
            assert [value for micro_batch in micro_batches for value in getattr(micro_batch, field)] == expected


@hypothesis.given(count=st.integers(1, 50), size=st.integers(1, 9), rank_count=st.integers(1, 6))
def test_evaluation_sampler_yields_each_index_once(count, size, rank_count):
    batches_by_rank = [list(EvaluationBatchSampler(count, size, rank, rank_count)) for rank in range(rank_count)]
    assert len({len(batches) for batches in batches_by_rank}) == 1
    indices = [index for batches in batches_by_rank for batch in batches for index in batch if index >= 0]
    assert sorted(indices) == list(range(count))


def test_hub_imagenet_labels_preserve_the_head_and_class_order(shapes_directory, tmp_path):
    model = zoo.load("resnet18")
    names = list(model.labels)
    names[134], names[517] = "crane", "crane2"
    renamed = zoo.load("resnet18", labels=names)
    assert torch.equal(renamed.net.fc.weight, model.net.fc.weight)
    image = (shapes_directory / "circle" / "000.png").read_bytes()
    data = zoo.ImageData({"train": [(image, name) for name in names]})
    assert defaults.order_labels(data, model.labels) == model.labels
    per_class = zoo.evaluate([(image, "crane"), (image + b"0", "crane2")], model)["per_class"]
    assert per_class[model.labels[134]]["samples"] == per_class[model.labels[517]]["samples"] == 1
    with pytest.raises(zoo.ZooError, match="crane"):
        zoo.evaluate([(image, "crane")], model)


def test_default_batches_are_not_augmented(shapes_directory):
    data = zoo.ImageData(shapes_directory, batch_size=30, val_fraction=0, workers=0)
    data.configure_for_model(data.labels, preprocessing := zoo.Preprocessing(48, crop_pct=1, resize="squash"))
    ((images, _),) = data.train_dataloader()
    originals = torch.stack([preprocessing.pixels(sample) for sample in data.validated.splits["train"]])
    differences = (images[:, None].float() - originals).abs().amax((2, 3, 4))
    assert differences.amin(1).max() <= 1  # bfloat16 resampling may round by one level.
