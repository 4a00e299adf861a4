"""Training from remote shards, also with several ranks and with data that exceeds the cache."""

import itertools
import time

import pytest
import yaml
from data.remote.stores import serve_s3_bucket
from data.sources.shards import build_members, write_image_shards, write_shard
from lightning.pytorch.callbacks import LambdaCallback
from support import ROOT, has_same_weights, read_metrics, run_python, run_tiny_finetune

import zoo
from zoo.data.synthetic import draw_shapes

SHARD_COUNT = 24


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return draw_shapes(tmp_path_factory.mktemp("images"), per_class=96, size=32)


@pytest.fixture
def large_store(empty_store, image_directory, shapes_directory, monkeypatch):
    """A server with 24 training shards of 12 images and a validation shard. The cache holds a third of them."""
    empty_store.byte_count = write_image_shards(image_directory, empty_store.directory, SHARD_COUNT)
    write_image_shards(shapes_directory, empty_store.directory, 1, "val")
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", str(empty_store.byte_count / 3e9))
    return empty_store


def list_draws(data, epoch):
    sampler = data.train_dataloader().sampler
    sampler.set_epoch(epoch)
    return [index for batch in sampler for index in batch.indices]


def test_order_is_global_if_the_data_fits_and_otherwise_a_deterministic_permutation(large_store, monkeypatch):
    first, second = (zoo.ImageData(large_store.url, batch_size=8, check=False) for _ in range(2))
    order = list_draws(first, 0)
    assert sorted(order) == list(range(288))
    assert order == list_draws(second, 0) != list_draws(first, 1)
    assert len({index // 12 for index in order[144:168]}) in range(3, 9)
    monkeypatch.delenv("ZOO_SHARD_CACHE_GB")
    remote, local = (zoo.ImageData(x, batch_size=8, check=False) for x in (large_store.url, large_store.directory))
    assert list_draws(remote, 0) == list_draws(local, 0) != order


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 0, "balance": True}])
def test_an_epoch_transfers_the_data_once_within_the_limit(large_store, cache_directory, options):
    data = zoo.ImageData(large_store.url, batch_size=4, cache_mb=0, check=False, **options)
    data.configure_for_model(data.labels, zoo.Preprocessing(size=32))
    loader = data.train_dataloader()
    for epoch in range(2):
        large_store.body_sizes.clear()
        loader.sampler.set_epoch(epoch)
        assert sum(len(targets) for _, targets in loader) == 288
        assert 0.6 < sum(large_store.body_sizes) / large_store.byte_count <= 1.3
        assert sum(path.stat().st_size for path in (cache_directory / "files").iterdir()) <= large_store.byte_count / 3


def test_shards_that_are_sorted_by_class_must_fit_in_the_cache(large_store, monkeypatch):
    for index in range(SHARD_COUNT):
        members = build_members(range(12 * index, 12 * index + 12), format_label=lambda n: str(n // 144))
        write_shard(large_store.directory / f"train-{index:02}.tar", members | {"padding.bin": bytes(50_000)})
    options = {"source": f"{large_store.url}/train-*.tar", "check": False, "val_fraction": 0, "batch_size": 8}
    with pytest.raises(zoo.ZooError, match=r"sorted by class.*ZOO_SHARD_CACHE_GB=1\."):
        zoo.ImageData(**options).train_dataloader()
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", "1")
    assert sorted(list_draws(zoo.ImageData(**options), 0)) == list(range(288))


def test_next_shards_are_downloaded_before_they_are_read(large_store, cache_directory):
    batches = iter(zoo.ImageData(large_store.url, batch_size=4, check=False).train_dataloader().sampler)
    for path in (cache_directory / "files").iterdir():
        path.unlink()
    large_store.body_sizes.clear()
    next(batches)
    deadline = time.monotonic() + 30
    while not large_store.body_sizes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_inspection_and_evaluation_read_shards_in_order(large_store, model, tmp_path):
    zoo.inspect(large_store.url, report=tmp_path / "data.html")
    assert len(large_store.body_sizes) <= 3.5 * SHARD_COUNT  # The index, the scan and the thumbnails.
    large_store.body_sizes.clear()
    assert zoo.evaluate(large_store.url, model, "train", report=tmp_path / "model.html")["samples"] == 288
    assert len(large_store.body_sizes) <= 3.5 * SHARD_COUNT


def stop_at_step(step):
    def check_step(trainer, *_):
        if trainer.global_step == step:
            raise InterruptedError

    return LambdaCallback(on_train_batch_start=check_step)


def test_streamed_run_resumes_exactly_with_a_new_signature_and_stores_none(
    large_store, cache_directory, tmp_path, monkeypatch, capsys, run_cli
):
    def run_training(name, signature, **options):
        large_store.required_query = f"sig={signature}"
        url = f"{large_store.url.replace('//', '//me:hunter1@')}/{{train-{{00..23}},val-00}}.tar?sig={signature}"
        return run_tiny_finetune(url, tmp_path / name, epochs=2, batch_size=16, data__cache_mb=0, **options)

    expected = run_training("whole", "hunter2")
    assert sum(large_store.body_sizes) <= 7 * large_store.byte_count  # Two epochs, and the passes before them.
    with pytest.raises(InterruptedError):
        run_training("resumed", "hunter3", checkpoint_minutes__=1e-9, trainer__callbacks=[stop_at_step(7)])
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", str(large_store.byte_count / 4e9))
    with pytest.raises(zoo.ZooError, match=r"Cannot resume.*ZOO_SHARD_CACHE_GB=0\.000"):
        run_training("resumed", "hunter4", resume=True)
    monkeypatch.delenv("ZOO_SHARD_CACHE_GB")
    steps = []
    recorder = LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    assert has_same_weights(run_training("resumed", "hunter5", resume=True, trainer__callbacks=[recorder]), expected)
    assert 0 < steps[0] <= 7

    assert "hunter" not in "".join(capsys.readouterr())
    for path in tmp_path.rglob("*"):
        assert "hunter" not in path.name and not (path.is_file() and b"hunter" in path.read_bytes()), path
    config_path = tmp_path / "whole" / "config.yaml"
    assert yaml.safe_load(config_path.read_text())["data"]["source"].endswith("val-00}.tar?REDACTED")
    exit_code, _, stderr = run_cli("train", "--config", config_path, "--resume")
    assert exit_code and "Pass the URL with --data.source" in stderr


@pytest.mark.slow
def test_two_ranks_with_two_workers_transfer_the_data_once(empty_store, image_directory, tmp_path, monkeypatch):
    byte_count, counter = write_image_shards(image_directory, empty_store.directory, 12), itertools.count()
    empty_store.select_fault = lambda *_: (503, {}) if next(counter) % 5 == 0 else None
    (script := tmp_path / "script.py").write_text(f"""
import os, sys
from support import run_tiny_finetune
for name, source in zip(sys.argv[2::2], sys.argv[3::2]):
    os.environ["ZOO_SHARD_CACHE"] = f"{tmp_path}/cache-{{name}}"
    out = f"{tmp_path}/{{name}}-{{sys.argv[1]}}"
    run_tiny_finetune(source, out, devices=2, batch_size=32, data__workers=2, data__cache_mb=0)
""")
    environment = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    with serve_s3_bucket(empty_store.directory, monkeypatch) as s3:
        sources = ("s3", s3.url, "http", empty_store.url + "/train-{00..11}.tar")
        run_python(script, 1, "local", empty_store.directory, *sources, env=environment)
        first_transfers = [sum(server.body_sizes) for server in (s3, empty_store)]
        assert all(byte_count <= transfer <= 1.1 * byte_count for transfer in first_transfers)
        run_python(script, 2, *sources, env=environment)
        assert [sum(server.body_sizes) for server in (s3, empty_store)] == first_transfers
    for name in ("s3-1", "http-1", "s3-2", "http-2"):
        assert has_same_weights(zoo.load(tmp_path / name), zoo.load(tmp_path / "local-1"))
        assert read_metrics(tmp_path / name)["top1"] == read_metrics(tmp_path / "local-1")["top1"]
