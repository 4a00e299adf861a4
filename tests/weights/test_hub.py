"""Hub downloads and uploads, with the real client and a loopback server."""

import json
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
from loopback_hub import TOKEN
from PIL import Image
from support import (
    ROOT,
    SHAPE_LABELS,
    compute_relative_error,
    has_same_weights,
    make_random_tensor,
    randomize_zero_weights,
    run_finetune,
    run_python,
    shrink_resnets,
)

import zoo
import zoo.models
from zoo.weights import manifest

MARKUP_LABELS = ['say "hi"', "two\n```\nlines", "<script>alert(1)</script>", "$a$ | {{ 1 + 1 }}", "猫"]


LOAD_SCRIPT = """
import sys, timm, torch, zoo, zoo.models
from PIL import Image
image = Image.open(sys.argv[1])
if sys.argv[3] == "zoo":
    net = zoo.load("me/mine")
    labels, transform = net.labels, net.transform
else:
    net = timm.create_model("hf-hub:me/mine", pretrained=True).eval()
    labels = net.pretrained_cfg["label_names"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
x = transform(image)[None].contiguous()
torch.save((list(labels), x, net(x).detach()), sys.argv[2])
"""


@pytest.fixture
def model(monkeypatch):
    """A narrow ResNet, which is fast to hash and upload. Only this process can load it."""
    shrink_resnets(monkeypatch, channels=(16,) * 4)
    return randomize_zero_weights(zoo.load("dca_se_resnet18", pretrained=False, labels=SHAPE_LABELS))


def test_concurrent_processes_load_pushed_model_into_empty_cache(hub_server, tmp_path):
    options = {"labels": MARKUP_LABELS, "image_size": 40, "resize": "pad"}
    model = randomize_zero_weights(
        zoo.load("dca_triplet_resnet18", False, attention_args={"kernel_size": 3}, **options)
    )
    model.push_to_hub("me/mine")
    assert hub_server.repos["me/mine"]["private"]
    assert len(hub_server.repos["me/mine"]["commits"]) == 2  # The Hub makes the first.
    assert hub_server.get_files("me/mine").keys() == {"model.safetensors", "config.json", "README.md"}

    Image.effect_noise((70, 50), 60).convert("RGB").save(photo := tmp_path / "photo.png")
    with ThreadPoolExecutor() as pool:
        libraries = ("zoo", "timm")
        list(pool.map(lambda name: run_python("-c", LOAD_SCRIPT, photo, tmp_path / name, name), libraries))
    expected = model.transform(photo)[None].contiguous()
    for library in libraries:
        labels, images, logits = torch.load(tmp_path / library)
        assert labels == MARKUP_LABELS
        assert torch.equal(images, expected)
        assert torch.equal(logits, model(expected))


def test_labels_cannot_inject_markup_into_model_card():
    model = zoo.load("se_resnet18", pretrained=False, labels=MARKUP_LABELS)
    text = model.push_to_hub("me/mine", dry_run=True).files["README.md"].decode()
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    assert "<script>" not in markdown.render(text)
    (json_block,) = (token.content for token in markdown.parse(text) if token.info == "json")
    assert json.loads(json_block) == MARKUP_LABELS


@pytest.fixture(scope="module")
def run_directory(shapes_directory, tmp_path_factory):
    run_finetune(shapes_directory, out := tmp_path_factory.mktemp("private-name"))
    return out


def test_pushed_run_has_metrics_and_working_example_but_no_private_data(
    run_directory, hub_server, run_cli, shapes_directory, tmp_path, monkeypatch, capsys
):
    code, out, _ = run_cli("push", run_directory, "me/mine", "--dry-run")
    assert code == 0 and "model.safetensors" in out and not hub_server.repos
    assert run_cli("push", run_directory, "me/mine", "--public")[0] == 0
    assert not hub_server.repos["me/mine"]["private"]
    uploaded = hub_server.get_files("me/mine")
    assert uploaded.keys() == {"model.safetensors", "trained_on.digests", "ood.safetensors", "config.json", "README.md"}
    for secret in (run_directory.name, shapes_directory.name, TOKEN):
        assert all(secret.encode() not in content for content in uploaded.values())

    card = huggingface_hub.ModelCard(uploaded["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "timm/resnet18.a1_in1k")
    top1 = json.loads((run_directory / "metrics.json").read_text())["top1"]
    assert card.data.eval_results[0].metric_value == top1
    assert "**trained**" in card.text
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert "circle" in capsys.readouterr().out


def test_finetune_pushes_to_hub(run_directory, shapes_directory, hub_server, tmp_path):
    model = run_finetune(shapes_directory, tmp_path / "run", model=run_directory, push_to_hub="me/mine")
    assert has_same_weights(model, zoo.load("me/mine"))


def test_revisions_load_online_and_from_cache(hub_server, model, tmp_path):
    first = model.push_to_hub("me/mine").commit
    model.labels = ["x", "y", "z"]
    model.push_to_hub("me/mine")
    assert zoo.load("me/mine").labels[0] == "x"
    assert zoo.load(f"me/mine@{first}").labels[0] == "circle"
    download_options = {"revision": first, "cache_dir": tmp_path / "custom-cache"}
    zoo.Classifier.from_pretrained("me/mine", token=TOKEN, **download_options)
    hub_server.repos.clear()
    assert zoo.Classifier.from_pretrained("me/mine", local_files_only=True, **download_options).labels[0] == "circle"


def test_references_of_timm_and_hub_urls_load(hub_server, model, tmp_path):
    first = model.push_to_hub("me/a").commit
    model.labels = ["x", "y", "z"]
    model.push_to_hub("me/a")
    model.save_pretrained(tmp_path / "saved")
    url = "https://huggingface.co/me/a"
    latest = ("hf-hub:me/a", "hf_hub:me/a", "hf://me/a", url, f"{url}/", f"{url}/tree/main", f"{hub_server.url}/me/a")
    for ref in (*latest, f"{url}/blob/main/model.safetensors", f"local-dir:{tmp_path}/saved"):
        assert zoo.load(ref).labels[0] == "x", ref
    for ref in (f"hf-hub:me/a@{first}", f"{url}/tree/{first}"):
        assert zoo.load(ref).labels[0] == "circle", ref
    assert zoo.load("hf-hub:timm/test_resnet.r160_in1k", pretrained=False).spec.architecture == "test_resnet"
    for ref in ("https://huggingface.co/datasets/me/a", f"{url}/tree/main/other", f"{hub_server.url}/a.pth?key=secret"):
        with pytest.raises(zoo.ZooError, match="not the URL of a model repository") as exc_info:
            zoo.load(ref)
        assert "secret" not in str(exc_info.value)


def test_all_files_come_from_one_commit_when_the_branch_moves(hub_server, model, monkeypatch):
    model.push_to_hub("me/mine")

    def download_then_commit(*arguments, **options):
        path = huggingface_hub.hf_hub_download(*arguments, **options)
        hub_server.add_commit("me/mine", {"model.safetensors": b"newer weights"})
        return path

    monkeypatch.setattr("zoo.weights.hub.hf_hub_download", download_then_commit)
    assert has_same_weights(zoo.load("me/mine"), model)


def test_private_push_to_public_repository_is_rejected(hub_server, model):
    hub_server.add_commit("me/open", {})
    with pytest.raises(zoo.ZooError, match="is public"):
        model.push_to_hub("me/open")
    assert hub_server.get_files("me/open") == {}


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("fault", ["flip", "truncate", "drop", "error"])
def test_corrupt_download_never_loads_wrong_weights(hub_server, model, fault, filename, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skip the client's retry backoff.
    model.push_to_hub("me/mine")
    hub_server.faults[filename] = [fault] * 100
    try:
        first = zoo.load("me/mine")
    except zoo.ZooError as error:
        assert "me/mine" in str(error) and "again" in str(error)
    else:
        assert fault == "drop" and has_same_weights(first, model)
    assert len(hub_server.faults[filename]) < 100
    hub_server.faults.clear()
    assert has_same_weights(zoo.load("me/mine"), model)


def test_hub_errors_have_specific_messages(hub_server, model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub_server.add_commit("me/gated", {}, gated=True)
    hub_server.add_commit("me/empty", {})
    hub_server.add_commit("me/bert", {"config.json": b'{"model_type": "bert"}'})
    expected = {
        "me/absent": "No directory or Hub repository",
        "me/gated": "is gated",
        "me/empty": "not a zoo model",
        "me/bert": "not a zoo model",
        "me/bert@v9": "no such revision",
    }
    for ref, message in expected.items():
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load(ref)
    with pytest.raises(zoo.ZooError, match="HTTP 401"):
        model.push_to_hub("me/mine", token="hf_wrong")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(zoo.ZooError, match="needs a Hub token"):
        model.push_to_hub("me/mine")
    hub_server.shutdown()
    hub_server.server_close()
    with pytest.raises(zoo.ZooError, match="is unreachable"):
        zoo.load("me/other")


@pytest.fixture(scope="module")
def seresnet50():
    reference = randomize_zero_weights(timm.create_model("seresnet50")).eval()
    return reference, safetensors.torch.save(reference.state_dict())


@pytest.mark.parametrize("tag", ["a1_in1k", "ra2_in1k"])
def test_trained_se_weights_match_timm_logits(hub_server, tag, seresnet50):
    reference, content = seresnet50
    hub_server.add_commit(f"timm/seresnet50.{tag}", {"model.safetensors": content})
    model, images = zoo.load(f"se_resnet50.{tag}"), make_random_tensor(2, 3, 64, 64)
    assert model.attention == "trained"
    assert model.transform.crop_pct == timm.get_pretrained_cfg(f"seresnet50.{tag}").crop_pct
    assert compute_relative_error(model(images), reference(images).detach()) < 80 * torch.finfo(torch.float32).eps


def test_manifest_weights_are_validated_by_hash_and_keys(hub_server, monkeypatch):
    weights = timm.create_model("resnet18").state_dict()
    del weights["layer3.0.bn2.bias"]
    entry = manifest.get_entry("se_resnet18")
    commit = hub_server.add_commit(entry.repository, {"model.safetensors": safetensors.torch.save(weights)})
    for sha256, message in ((entry.sha256, "checksum"), (None, r"missing: layer3\.0\.bn2\.bias")):
        monkeypatch.setitem(manifest.load_entries(), entry.name, replace(entry, revision=commit, sha256=sha256))
        with pytest.raises(zoo.ZooError, match=message):
            zoo.load("se_resnet18", num_classes=2)
        with pytest.raises(zoo.ZooError, match=message):
            timm.create_model("se_resnet18", pretrained=True, num_classes=2)


def test_weights_script_publishes_pins_and_verifies_entries(hub_server, tmp_path, monkeypatch, capsys):
    model = randomize_zero_weights(zoo.load("cbam_resnet18", pretrained=False))
    model.net.bn1.num_batches_tracked += 1
    model.save_pretrained(run_directory := tmp_path / "run")
    model = zoo.load(run_directory)
    model.spec = replace(model.spec, metrics={"val": {"top1": 1.5, "top5": 2.5, "samples": 9}})
    model.save_pretrained(run_directory)
    (manifest_path := tmp_path / "manifest.json").write_bytes(manifest.MANIFEST_PATH.read_bytes())

    def run_script(*arguments):
        path = str(ROOT / "scripts" / "weights.py")
        monkeypatch.setattr("sys.argv", [path, "--manifest", *map(str, (manifest_path, *arguments))])
        capsys.readouterr()
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as exit_error:
            return exit_error.code if isinstance(exit_error.code, int) else int(bool(exit_error.code))
        return 0

    publish_options = ("--tag", "mine", "--license", "mit", "--measured-by", "a test", "--dataset", "noise")
    assert run_script("publish", run_directory, "me/cbam", *publish_options) == 0
    entry = manifest.ManifestEntry(
        "cbam_resnet18.mine", **json.loads(manifest_path.read_text())["weights"]["cbam_resnet18.mine"]
    )
    assert (entry.attention, entry.accuracy["top1"], entry.is_pinned) == ("trained", 1.5, True)
    monkeypatch.setitem(manifest.load_entries(), entry.name, entry)
    assert has_same_weights(zoo.load(entry.name), model)

    commit = hub_server.add_commit("timm/resnet101.a1_in1k", {"model.safetensors": b"weights"})
    assert run_script("pin", "*resnet101") == 0
    pinned = manifest.parse_manifest(json.loads(manifest_path.read_text()))
    assert pinned["cbam_resnet101.graft_a1_in1k"].revision == commit
    assert run_script("verify", "*.mine") == 0
    assert "me/cbam" in capsys.readouterr().out
    assert run_script("verify", "resnet18") == 1


def test_load_accepts_etag_timeout_beyond_socket_limit(hub_server):
    """The client reads the variable on import, so the model is loaded in a subprocess."""
    zoo.load("test_resnet", pretrained=False, labels=SHAPE_LABELS).push_to_hub("me/mine")
    script = "import zoo; print(*zoo.load('me/mine').labels)"
    assert run_python("-c", script, env={"HF_HUB_ETAG_TIMEOUT": "1500000000"}).stdout.split() == SHAPE_LABELS
