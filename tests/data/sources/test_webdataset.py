"""WebDataset shards, on disk. tests/data/remote covers those behind URLs."""

import gzip
import json
import pickle
import tracemalloc
from pathlib import Path

import pytest
import webdataset
from data.sources.building import read_index, summarize_index
from data.sources.shards import build_members, build_pairs, read_samples, write_shard
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.data.labels import get_wordnet_ids

EXPECTED = {"train": build_pairs(range(8)), "val": build_pairs(range(8, 12))}


@pytest.fixture
def shard_directory(tmp_path):
    for index, name in enumerate(("set-train-00", "set-train-01", "set-validation-00")):
        write_shard(tmp_path / "data" / f"{name}.tar", build_members(range(4 * index, 4 * index + 4)))
    return tmp_path / "data"


def test_paths_patterns_lists_dicts_and_urls_are_equivalent(shard_directory):
    train, val = f"{shard_directory}/set-train-{{00..01}}.tar", shard_directory / "set-validation-00.tar"
    sources = [
        shard_directory,
        shard_directory.parent,
        f"{shard_directory}/*.tar",
        shard_directory / "set-*.tar",
        f"{train}::{val}",
    ]
    sources += [[train, val], {"train": train, "valid": [val]}, shard_directory.as_uri()]
    for source in sources:
        assert read_samples(read_index(source)) == EXPECTED, source
    assert read_samples(read_index(train)) == {"train": EXPECTED["train"]}
    assert read_samples(read_index(val)) == {"val": EXPECTED["val"]}
    assert read_samples(read_index(shard_directory, split_column="none")) == {"all": build_pairs(range(12))}


def test_compressed_shards_are_readable_after_pickling(shard_directory):
    for path in list(shard_directory.iterdir()):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert read_samples(pickle.loads(pickle.dumps(read_index(shard_directory)))) == EXPECTED


def test_split_directories_with_classnames_file(tmp_path):
    write_shard(tmp_path / "train" / "0.tar", build_members(range(4)))
    write_shard(tmp_path / "test" / "0.tar", build_members(range(2)))
    (tmp_path / "classnames.txt").write_text("zebra\nant\n")
    splits = {"train": tmp_path / "train" / "0.tar", "test": f"{tmp_path}/test/*.tar"}
    for source in (tmp_path, f"{tmp_path}/{{train,test}}/0.tar", splits, list(splits.values())):
        assert summarize_index(read_index(source)) == (["zebra", "ant"], {"train": 4, "test": 2})
    assert read_index(splits["train"]).labels == ["zebra", "ant"]


def test_json_labels_and_unlabeled_test_split(tmp_path):
    def format_label(n):
        return json.dumps({"width": n, "label": "ab"[n % 2], "kind": "xyz"[n % 3], "exif": {}})

    write_shard(tmp_path / "train-0.tar", build_members(range(6), "json", format_label))
    write_shard(tmp_path / "test-0.tar", {"7.jpg": "7"})
    write_shard(tmp_path / "val-0.tar", build_members(range(6, 9), "json", format_label))
    assert summarize_index(read_index(tmp_path)) == (["a", "b"], {"train": 6, "val": 3})
    assert read_index(tmp_path, label_column="kind").labels == ["x", "y", "z"]


def test_imagenet_indices_map_to_wordnet_ids(tmp_path):
    ids = get_wordnet_ids()
    for split, key in (("train", "{id}_{n}"), ("validation", "ILSVRC2012_val_{n:08}")):
        keys = [key.format(id=wnid, n=n) for n, wnid in enumerate(ids)]
        files = {f"{k}.{s}": str(n) for n, k in enumerate(keys) for s in ("jpg", "cls")}
        write_shard(tmp_path / f"imagenet1k-{split}-0000.tar", files)
    samples = read_samples(read_index(tmp_path))
    assert samples["train"] == samples["val"] == list(enumerate(ids))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_members(range(2)) | {"2.jpg": "2"}, "sample a-1.tar/2 has no label"),
        (build_members([0, 2]) | {"1.jpg": "1"}, "sample a-1.tar/1 has no label"),
        (build_members(range(2)) | {"1.seg.png": ""}, "several images.*--path-column"),
        (build_members(range(2)) | {"1.json": "{"}, r"1\.json"),
        (build_members(range(2)) | {"../3.jpg": ""}, "outside the archive root"),
        ([*build_members(range(2)).items(), ("1.jpg", "")], "two files named 1.jpg"),
    ],
)
def test_malformed_shards_are_rejected(tmp_path, files, message):
    with pytest.raises(zoo.ZooError, match=message):
        read_index(write_shard(tmp_path / "a-1.tar", files))


def test_missing_truncated_and_unassigned_shards_are_rejected(shard_directory):
    for source, message in [
        (f"{shard_directory}/set-train-{{00..02}}.tar", "no WebDataset shards.*train-02"),
        (f"{shard_directory}/{{0..99999999999}}.tar", "over 1,000,000"),
        (f"{shard_directory}/{{0..9.tar", "not a valid shard pattern"),
        ("nowhere://a/b.tar", "Cannot fetch nowhere"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            read_index(source)
    unassigned = write_shard(shard_directory / "more-00.tar", build_members(range(20, 24)))
    with pytest.raises(zoo.ZooError, match=r"these do not: more-00\.tar"):
        read_index(shard_directory)
    unassigned.write_bytes(unassigned.read_bytes()[:2048])
    with pytest.raises(zoo.ZooError, match="truncated"):
        read_index(shard_directory, split_column="none")


def test_pickles_and_pipe_urls_are_not_executed(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path = write_shard(tmp_path / "a-0.tar", build_members(range(2)) | {"0.pyd": pickle.dumps(TouchOnUnpickle())})
    assert read_index(path).labels == ["0", "1"]
    with pytest.raises(zoo.ZooError):
        read_index(f"pipe:touch {tmp_path}/ran; cat {{a,b}}.tar")
    assert not (tmp_path / "ran").exists()


def test_indexing_keeps_no_image_bytes_in_memory(tmp_path):
    for index in range(20):
        write_shard(tmp_path / f"{index}.tar", build_members(range(2)) | {"0.jpg": bytes(2**20)})
    read_index(tmp_path)
    tracemalloc.start()
    dataset_index = read_index(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summarize_index(dataset_index)[1] == {"all": 40} and peak < 2**20


@given(st.lists(st.integers(0, 11), min_size=2, max_size=30), st.integers(1, 9))
def test_shard_writer_output_round_trips(tmp_path_factory, classes, samples_per_shard):
    shard_directory = tmp_path_factory.mktemp("written")
    with webdataset.ShardWriter(f"{shard_directory}/%04d.tar", maxcount=samples_per_shard, verbose=0) as writer:
        for index, label in enumerate(classes):
            writer.write({"__key__": f"a/b{index}", "png": b"%d" % index, "cls": label})
    assert read_samples(read_index(shard_directory)) == {"all": [(n, str(label)) for n, label in enumerate(classes)]}


@pytest.mark.parametrize("key", ["photo{0}_jpg.rf.{0:x}", "frame.{}", "v1.0/{}"])
def test_keys_may_contain_dots(tmp_path, key):
    members = {key.format(int(name[0])) + name[1:]: text for name, text in build_members(range(6)).items()}
    assert read_samples(read_index(write_shard(tmp_path / "train-0000.tar", members))) == {
        "train": build_pairs(range(6))
    }


def test_group_field_is_inferred_beside_a_class_member(tmp_path):
    members = build_members(range(6)) | build_members(range(6), "json", lambda n: json.dumps({"video_id": n // 3}))
    index = read_index(write_shard(tmp_path / "train-0000.tar", members))
    assert [sample.group for sample in index.splits["train"]] == list("000111")
