"""Shards behind HTTP, S3 and Hub URLs: transfers, retries and error messages."""

import logging
import pickle
import time
import traceback
from email.utils import formatdate

import huggingface_hub
import pytest
from data.remote.stores import HUB_REPOSITORY, serve_s3_bucket
from data.sources.building import read_index
from data.sources.shards import build_members, build_pairs, read_samples, write_shard

import zoo
from zoo.data.remote import transport

EXPECTED = {"train": build_pairs(range(8)), "val": build_pairs(range(8, 12))}
SHARD_SIZES = [10240] * 3


@pytest.fixture
def hub_url(store, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", store.url)
    template = store.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    return f"hf://{HUB_REPOSITORY}"


def check_store(url, body_sizes, replace_validation_shard):
    """Assert that every form of `url` downloads each shard once in total, and that a changed shard is noticed."""
    pattern = url + "/{train-{00..01},val-00}.tar"
    splits = {"train": f"simplecache::{url}/train-*.tar", "val": f"{url}/val-00.tar"}
    for source in (pattern, url, f"{url}/*.tar", f"simplecache::{pattern}", splits):
        assert read_samples(pickle.loads(pickle.dumps(read_index(source)))) == EXPECTED, source
    assert body_sizes == SHARD_SIZES
    with pytest.raises(zoo.ZooError, match=r"train-02\.tar"):
        read_index(url + "/train-{00..02}.tar")
    replace_validation_shard()
    assert read_samples(read_index(pattern))["val"] == build_pairs(range(20, 24))
    assert body_sizes == [*SHARD_SIZES, 10240]


def replace_shard(store):
    return write_shard(store.directory / "val-00.tar", build_members(range(20, 24)))


def test_http_shards_are_downloaded_once(store):
    check_store(store.url, store.body_sizes, lambda: replace_shard(store))


def test_hub_shards_are_downloaded_once(store, hub_url):
    check_store(hub_url, store.body_sizes, lambda: replace_shard(store))


def test_s3_shards_are_downloaded_once(store, monkeypatch):
    with serve_s3_bucket(store.directory, monkeypatch) as s3:
        check_store(s3.url, s3.body_sizes, lambda: s3.client.put_file(replace_shard(store), f"{s3.url}/val-00.tar"))


def test_hub_download_is_verified_by_its_digest(store, hub_url):
    store.inject_faults("GET", "flip", (503, {}))
    assert read_samples(read_index(f"{hub_url}/val-00.tar")) == {"val": EXPECTED["val"]}
    assert store.body_sizes == [10240] * 2


@pytest.mark.parametrize("fault", [(503, {}), (429, {}), (500, {"Retry-After": "soon"}), "drop", "truncate"])
def test_transient_download_errors_are_retried(store, fault):
    store.inject_faults("GET", *[fault] * 7)
    assert read_samples(read_index(store.pattern)) == EXPECTED


def test_failed_head_request_transfers_no_content(store):
    read_index(store.pattern)
    store.inject_faults("HEAD", *[(503, {})] * 7)
    assert read_samples(read_index(store.pattern)) == EXPECTED
    assert store.body_sizes == SHARD_SIZES


@pytest.mark.parametrize(
    ("fault", "message", "attempt_count"),
    [
        ((503, {}), "503.*8 attempts", 8),
        ("truncate", "5,120 bytes instead of 10,240", 8),
        ((403, {}), "403.*expired", 1),
        ((429, {"Retry-After": "7200"}), "wait 7200 s", 1),
    ],
)
def test_persistent_errors_stop_the_run(store, cache_directory, fault, message, attempt_count):
    store.inject_faults("GET", *[fault] * 100)
    with pytest.raises(zoo.ZooError, match=rf"Cannot fetch {store.url}/val-00\.tar.*{message}"):
        zoo.inspect(f"{store.url}/val-00.tar")
    assert sum(method == "GET" for _, method, _ in store.requests) == attempt_count
    assert not list((cache_directory / "files").iterdir())


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_retry_after_is_honored(store, method):
    deadline = int(time.time()) + 2
    store.inject_faults(method, (429, {"Retry-After": "1" if method == "GET" else formatdate(deadline, usegmt=True)}))
    read_index(f"{store.url}/val-00.tar")
    first, second = (moment for moment, name, path in store.requests if name == method and path.endswith(".tar"))
    assert second >= (first + 1 if method == "GET" else deadline)


def test_retries_back_off(store, monkeypatch):
    monkeypatch.setattr(transport, "RETRY_DELAYS", (0.1, 0.3))
    store.inject_faults("GET", (503, {}), (503, {}))
    read_index(f"{store.url}/val-00.tar")
    first, second, third = (moment for moment, method, _ in store.requests if method == "GET")
    assert second - first >= 0.1 and third - second >= 0.3


def test_presigned_url_is_sent_unchanged_and_needs_no_head_request(store):
    store.select_fault = lambda method, _: (403, {}) if method == "HEAD" else None
    for signature in ("a%2Fb%3D*", "c~d%7E"):
        store.required_query = f"Expires=1&Signature={signature}"
        assert read_samples(read_index(f"{store.pattern}?{store.required_query}")) == EXPECTED
    assert [size for size in store.body_sizes if size > 1] == SHARD_SIZES


def test_query_applies_to_a_directory_and_its_class_names(store):
    (store.directory / "classnames.txt").write_text("zebra\nant\n")
    store.required_query = "token=abc"
    for source in (store.url, f"{store.url}/*.tar", store.pattern):
        assert read_index(f"{source}?token=abc").labels == ["zebra", "ant"]
    assert sorted(store.body_sizes) == [10, *SHARD_SIZES]


def test_urls_that_differ_only_in_their_query_are_rejected(store):
    with pytest.raises(zoo.ZooError, match="differ only in their query"):
        read_index(store.url + "/val-00.tar?part={1,2}")


@pytest.mark.parametrize("path", ["/val-00.tar", "/missing.tar", "/*.tar", "/missing/", "/{0..tar", "/labels.csv"])
@pytest.mark.parametrize("status", [403, 503])
def test_errors_and_logs_have_no_credentials(store, caplog, capsys, path, status):
    store.select_fault = lambda method, _: (status, {}) if method == "GET" else None
    caplog.set_level(logging.DEBUG)
    url = f"{store.url.replace('//', '//me:hunter2@')}{path}?sig=hunter3"
    with pytest.raises(zoo.ZooError, match=r"127\.0\.0\.1") as error:
        zoo.inspect(url)
    assert "hunter" not in "".join([*traceback.format_exception(error.value), caplog.text, *capsys.readouterr()])
