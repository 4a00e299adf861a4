"""The publishers' checkpoints by name, from a loopback server that has seeded files in their layouts.

published_layouts.json.xz has test cases as in tests/reference, with the `modules` and the `arch` that the authors'
trainers save. Their logits are from the authors' code.
"""

import hashlib
import io
import json
import lzma
import re
import shlex
import threading
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import huggingface_hub
import pytest
import requests
import timm
import torch
from support import ROOT, compute_relative_error, has_same_weights, make_random_tensor, run_finetune, vectors

import zoo
import zoo.models
from zoo.weights import manifest, publishers

LAYOUTS = json.loads(lzma.decompress(Path(__file__).with_name("published_layouts.json.xz").read_bytes()))
PUBLISHED_ENTRIES = [entry for entry in manifest.filter_entries() if entry.source == "publisher"]
TOLERANCE = 800 * torch.finfo(torch.float32).eps
TRIPLET_NAME, CIFAR_NAME = "triplet_resnet18.authors_in1k", "se_resnet20.pytorchcv_cifar100"
TRIPLET_CASE = vectors.read_case(ROOT / "tests" / "reference" / "triplet-triplet_resnet18.json")
QUOTA_PAGE = b'<html><p class="uc-error-subcaption">Too many users have downloaded this file recently.</p></html>'
CONFIRMATION_PAGE = (
    '<form id="download-form" action="https://drive.usercontent.google.com/download">'
    '<input type="hidden" name="id" value="{}"><input type="hidden" name="confirm" value="t"></form>'
)


class PublisherHandler(BaseHTTPRequestHandler):
    """Serves `server.files` by URL, behind Google Drive's confirmation page, or responds with `server.fault`."""

    def do_GET(self):
        url, fault = f"https:/{self.path}", self.server.fault
        file_id = parse_qs(urlsplit(url).query).get("id", [None])[0]
        if fault == "quota":
            return self.send_content(QUOTA_PAGE, {"Content-Type": "text/html"})
        if file_id and "confirm=t" not in url:
            return self.send_content(CONFIRMATION_PAGE.format(file_id).encode(), {"Content-Type": "text/html"})
        content = self.server.files.get(f"https://drive.google.com/file/d/{file_id}/view" if file_id else url)
        if content is None or fault == "missing":
            return self.send_error(404)
        self.server.download_count += 1
        headers = {"Content-Disposition": 'attachment; filename="model_best.pth.tar"'}
        headers |= {"Content-Length": len(content)} if fault == "disconnect" else {}
        return self.send_content(content[:-1000] if fault else content, headers)

    def send_content(self, content, headers):
        self.send_response(200)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        """Log nothing."""


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback server that receives everything that `requests` sends, with the host as the first path component."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), PublisherHandler)
    server.files, server.fault, server.download_count = {}, None, 0
    send_request = requests.adapters.HTTPAdapter.send

    def send_to_loopback(adapter, request, **options):
        rerouted = request.copy()
        rerouted.url = f"http://127.0.0.1:{server.server_port}/{request.url.partition('://')[2]}"
        return send_request(adapter, rerouted, **options | {"proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_to_loopback)
    monkeypatch.setattr(publishers, "RETRY_COUNT", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def serialize_checkpoint(content):
    torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def publish_case(server, name, case):
    """Serve the seeded weights of `case` at the URL of `name`, as the authors' trainers save them. Return the file."""
    state_dict = OrderedDict((f"module.{key}", value) for key, value in vectors.make_state_dict(case).items())
    state_dict._metadata = {f"module.{module}".rstrip("."): {"version": 1} for module in case.get("modules", ())}
    content = serialize_checkpoint({"epoch": 100, "arch": case.get("arch", "resnet"), "state_dict": state_dict})
    server.files[manifest.get_entry(name).url] = content
    return content


def publish_pytorchcv_network(server, monkeypatch, name):
    """Serve pytorchcv's seeded network at the URL of `name`, put its SHA-1 in the manifest, and return the network."""
    entry = manifest.get_entry(name)
    torch.manual_seed(0)
    network = pytest.importorskip("pytorchcv.model_provider").get_model(entry.accuracy["measured_model"])
    network.features.final_pool = torch.nn.AdaptiveAvgPool2d(1)  # Equivalent to its fixed pool at its own input size.
    for module in network.modules():  # The initial BatchNorm statistics would saturate every gate.
        module.momentum = 1.0
    with torch.no_grad():
        network(make_random_tensor(4, 3, 64, 64))
    content = serialize_checkpoint(network.state_dict())
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(Path(entry.url).stem, content)
    server.files[entry.url] = buffer.getvalue()
    monkeypatch.setitem(manifest.load_entries(), name, replace(entry, sha1=hashlib.sha1(content).hexdigest()))
    return network.eval()


def assert_reference_logits(model, case):
    with torch.no_grad():
        assert compute_relative_error(model(vectors.make_images(case))[:, :32], case["eval"]) < TOLERANCE


def list_cached_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_checkpoint_loads_by_name_with_the_logits_of_the_authors_code(name, server):
    publish_case(server, name, LAYOUTS[name])
    model, entry = zoo.load(name), manifest.get_entry(name)
    assert_reference_logits(model, LAYOUTS[name])
    assert (model.attention, model.spec.options, model.spec.license) == ("trained", entry.options, entry.license)
    assert entry.parameters == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "mnasnet" in name or "ge_mobilenet" in name])
def test_checkpoint_is_converted_without_its_name(name, server, tmp_path):
    (tmp_path / "model_best.pth.tar").write_bytes(publish_case(server, name, LAYOUTS[name]))
    assert_reference_logits(zoo.convert(tmp_path / "model_best.pth.tar"), LAYOUTS[name])


def test_file_decides_the_projection_depth_in_both_libraries(server):
    name, case = "dca_se_resnet50.dcanet_in1k", vectors.read_case(ROOT / "tests/reference/dcanet-dca_se_resnet50.json")
    assert manifest.get_entry(name).options == {"attention_args": {"projection_layers": 2}}
    publish_case(server, name, case)
    assert_reference_logits(timm.create_model(name, pretrained=True).eval(), case)
    assert_reference_logits(zoo.load(name), case)


@pytest.mark.parametrize("name", [CIFAR_NAME, "se_resnet56.pytorchcv_cifar10", "se_resnet50.pytorchcv_conv1_in1k"])
def test_pytorchcv_checkpoint_loads_by_name_and_is_recognized_by_hash(name, server, monkeypatch, tmp_path):
    network, images = publish_pytorchcv_network(server, monkeypatch, name), make_random_tensor(2, 3, 64, 64, seed=1)
    model, entry = zoo.load(name), manifest.get_entry(name)
    assert compute_relative_error(model(images), network(images).detach()) < TOLERANCE
    assert (model.spec.options, model.transform) == (entry.options, zoo.Preprocessing(**entry.preprocessing))
    assert (
        model.labels[1].partition(",")[0] == {10: "automobile", 100: "aquarium_fish", 1000: "goldfish"}[entry.classes]
    )
    (tmp_path / "renamed.zip").write_bytes(server.files[entry.url])
    assert zoo.convert(tmp_path / "renamed.zip").spec == model.spec


def test_file_with_another_hash_is_not_cached(server, monkeypatch, tmp_path):
    entry = manifest.get_entry(CIFAR_NAME)
    publish_pytorchcv_network(server, monkeypatch, CIFAR_NAME)
    monkeypatch.setitem(manifest.load_entries(), CIFAR_NAME, entry)
    with pytest.raises(zoo.ZooError, match=f"has the SHA-1 .* is {entry.sha1}"):
        zoo.load(CIFAR_NAME)
    assert not list_cached_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        (TRIPLET_NAME, "quota", "Too many users"),
        (TRIPLET_NAME, "disconnect", "incomplete"),
        (TRIPLET_NAME, "truncated", "corrupt"),
        (CIFAR_NAME, "quota", "zip|corrupt"),
        (CIFAR_NAME, "truncated", "zip|corrupt"),
        (CIFAR_NAME, "missing", "404"),
    ],
)
def test_failed_download_is_not_cached_and_the_suggested_command_works(
    name, fault, reason, server, monkeypatch, tmp_path, run_cli
):
    if name == CIFAR_NAME:
        publish_pytorchcv_network(server, monkeypatch, name)
    else:
        publish_case(server, name, TRIPLET_CASE)
    server.fault, url = fault, manifest.get_entry(name).url
    with pytest.raises(zoo.ZooError, match=rf"could not be fetched: .*({reason}).*\nDownload {re.escape(url)}") as info:
        zoo.load(name)
    assert not list_cached_files(tmp_path)
    (path := tmp_path / ("download.zip" if url.endswith(".zip") else "download.pth.tar")).write_bytes(server.files[url])
    command = re.search("`zoo (.*)`", str(info.value))[1].replace("FILE", str(path))
    assert run_cli(*shlex.split(command))[0] == 0
    assert zoo.load(name, local_files_only=True).attention == "trained"


def test_file_of_another_network_is_rejected(server, tmp_path):
    publish_case(server, "triplet_resnet50.authors_in1k", TRIPLET_CASE)
    with pytest.raises(zoo.ZooError, match=r"contains triplet_resnet18 .* not triplet_resnet50\.authors_in1k"):
        zoo.load("triplet_resnet50.authors_in1k")
    assert not list_cached_files(tmp_path)


def test_concurrent_loads_download_once_and_then_work_offline(server, monkeypatch, tmp_path):
    publish_case(server, TRIPLET_NAME, TRIPLET_CASE)
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(zoo.load, [TRIPLET_NAME] * 3))
    assert server.download_count == 1 and all(has_same_weights(model, models[0]) for model in models)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_reference_logits(zoo.load(TRIPLET_NAME), TRIPLET_CASE)
    with pytest.raises(zoo.ZooError, match="not in the cache, and offline mode is on"):
        zoo.load(TRIPLET_NAME, cache_dir=tmp_path / "empty")


def test_corrupt_cache_entry_is_downloaded_again(server, monkeypatch, tmp_path):
    publish_pytorchcv_network(server, monkeypatch, CIFAR_NAME)
    model = zoo.load(CIFAR_NAME)
    for file_name in ("model.safetensors", "config.json"):
        next(tmp_path.rglob(file_name)).write_bytes(b"")
        assert has_same_weights(zoo.load(CIFAR_NAME), model)
    assert server.download_count == 3


def test_checkpoint_is_fine_tuned_and_used_by_the_command_line(server, shapes_directory, tmp_path, run_cli):
    name = "dca_se_mnasnet_100.dcanet_in1k"
    publish_case(server, name, LAYOUTS[name])
    assert run_cli("predict", shapes_directory / "circle" / "000.png", "--model", name)[0] == 0
    run_finetune(shapes_directory, tmp_path / "run", model=name, mode="head")
    model = zoo.load(tmp_path / "run")
    assert (model.attention, model.spec.license, server.download_count) == ("trained", "unknown", 1)
    assert model.spec.options["attention_stages"] == [2, 3, 4, 5, 6, 7]


def test_publishers_checkpoints_are_marked_and_never_the_default(run_cli):
    rows = {line.split()[0]: line for line in run_cli("list", "--trained")[1].splitlines() if line.strip()}
    for entry in PUBLISHED_ENTRIES:
        assert "untested" in rows[entry.name] and ("none stated" in rows[entry.name]) == ("dcanet" in entry.name)
        assert timm.is_model_pretrained(entry.name)
        assert manifest.get_entry(entry.architecture) != entry
        assert timm.get_pretrained_cfg(entry.architecture).url != entry.url
    assert manifest.get_entry("dca_se_resnet50").name == "dca_se_resnet50.graft_a1_in1k"
    with pytest.raises(zoo.ZooError, match=r"no default weights.*se_resnet56\.pytorchcv_cifar10"):
        zoo.load("se_resnet56")


def test_manifest_has_pytorchcv_hashes_and_urls():
    model_store = pytest.importorskip("pytorchcv.models.common.model_store")
    for entry in (entry for entry in PUBLISHED_ENTRIES if "pytorchcv" in entry.name):
        name = entry.accuracy["measured_model"]
        parameter_count, error, sha1, release = model_store.get_model_metainfo(name)
        assert (entry.sha1, entry.parameters) == (sha1, int(parameter_count))
        assert (
            entry.url
            == f"{model_store.imgclsmob_repo_url}/releases/download/{release}/{name}-{error}-{sha1[:8]}.pth.zip"
        )
