"""Content and validation of `push_to_hub`, with the loopback server as the Hub."""

import json
import time
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from support import has_same_weights, run_finetune

import zoo
from zoo.data.training_record import TrainingRecord


@pytest.fixture(scope="module")
def untrained_model():
    return zoo.load("se_resnet18", pretrained=False, num_classes=2)


def get_licenses(files):
    config = json.loads(files["config.json"])
    return ModelCard(files["README.md"].decode()).data.license, config["zoo"]["license"]


def test_license_does_not_mark_attention_as_trained(untrained_model, hub_server):
    untrained_model.push_to_hub("org/mine", license="mit")
    uploaded = hub_server.get_files("org/mine")
    assert get_licenses(uploaded) == ("mit", "mit") and b"**untrained**" in uploaded["README.md"]
    assert zoo.load("org/mine").attention == "untrained"


def test_custom_card_is_uploaded_and_license_argument_overrides_it(untrained_model, hub_server, run_cli, tmp_path):
    untrained_model.save_pretrained(directory := tmp_path / "model")
    readme = directory / "README.md"

    def push_card(text, *options):
        readme.write_text(text)
        code, _, stderr = run_cli("push", directory, "me/mine", *options)
        assert (code, "metadata" in stderr) == (0, False), stderr
        return get_licenses(hub_server.get_files("me/mine")), hub_server.get_files("me/mine")["README.md"].decode()

    edited = readme.read_text().replace("---\n", "---\nlicense: cc-by-4.0\n", 1) + "My words."
    licenses, text = push_card(edited, "--license", "mit")
    assert licenses == ("mit", "mit") and "- Licence: mit\n" in text and "cc-by" not in text
    assert text.endswith("My words.") and 'zoo.load("me/mine")' in text
    custom_card = "---\n# Mine.\nlicense: cc-by-4.0\n---\nAll my own."
    assert push_card(custom_card) == (("cc-by-4.0", "cc-by-4.0"), custom_card)
    assert push_card("# Only words")[1] == "---\nlicense: cc-by-4.0\n---\n# Only words"


def test_added_layers_and_training_record_are_uploaded(hub_server):
    class ClassifierWithAddedLayer(zoo.Classifier):
        def __init__(self, spec, net):
            super().__init__(spec, net)
            self.extra_layer = torch.nn.Linear(2, 2)

    model = ClassifierWithAddedLayer.from_pretrained("resnet18", pretrained=False, num_classes=2)
    model.spec = replace(model.spec, trained_on=TrainingRecord(keys := np.arange(5001, 5003) ** 5))
    model.push_to_hub("me/mine")
    uploaded = hub_server.get_files("me/mine")
    assert uploaded.keys() == {
        "model.safetensors",
        "added.safetensors",
        "trained_on.digests",
        "config.json",
        "README.md",
    }
    loaded = ClassifierWithAddedLayer.from_pretrained("me/mine")
    assert has_same_weights(loaded, model) and loaded.spec.trained_on.trained.tolist() == keys.tolist()


def test_license_is_added_to_card_without_metadata(untrained_model):
    files = untrained_model.push_to_hub("me/mine", license="mit", card="# Words", dry_run=True).files
    assert get_licenses(files) == ("mit", "mit") and files["README.md"].endswith(b"\n# Words")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repo_id": "me/a--b"}, "Cannot have -- or .."),
        ({"repo_id": "me/a.git", "dry_run": True}, "cannot end by '.git'"),
        ({"repo_id": "me/" + "a" * 97}, "maximum length"),
        ({"repo_id": "you/mine"}, "one of: me, org"),
        ({"license": "MIT"}, r'"license" must be one of \[apache-2.0, mit'),
        ({"license": "mine-1.0"}, '"license" must be one of'),
        ({"license": "MIT", "dry_run": True}, "must be lowercase: 'mit'"),
        ({"card": "---\nlicense: mine\n---\n"}, '"license" must be one of'),
        ({"card": "---\nlicense: [\n---\n"}, "invalid YAML metadata"),
        ({"commit_message": ""}, "commit_message must not be empty"),
    ],
)
def test_invalid_arguments_are_rejected_before_repository_is_created(options, message, untrained_model, hub_server):
    with pytest.raises(zoo.ZooError, match=message) as exc_info:
        untrained_model.push_to_hub(**{"repo_id": "me/mine"} | options)
    assert not hub_server.repos and not hub_server.objects and "again" not in str(exc_info.value)


def test_finetune_validates_push_before_training(hub_server, shapes_directory, tmp_path, monkeypatch):
    def assert_rejected(repository, message):
        with pytest.raises(zoo.ZooError, match=message):
            run_finetune(shapes_directory, tmp_path / "run", push_to_hub=repository)
        assert not (tmp_path / "run").exists() and list(hub_server.repos) == ["me/open"]

    hub_server.add_commit("me/open", {})
    assert_rejected("me/a--b", "Cannot have --")
    assert_rejected("me/open", "is public")
    assert_rejected("you/mine", "cannot write")
    hub_server.role = "read"
    assert_rejected("me/mine", "is read-only")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert_rejected("me/mine", "Invalid credentials.*hf auth login")


@pytest.mark.parametrize("route", ["/repos/create", "/objects/batch", "/commit/"])
def test_server_error_message_is_escaped_and_reported(route, untrained_model, hub_server):
    hub_server.route_errors = {route: (403, "Private storage limit reached\x1b[2J"), "whoami": (429, "Slow")}
    with pytest.raises(zoo.ZooError, match=r"403.*Private storage limit reached\\x1b") as exc_info:
        untrained_model.push_to_hub("me/mine")
    assert "token" not in str(exc_info.value) and "again" not in str(exc_info.value)
    assert not hub_server.repos


@pytest.fixture
def small_model():
    return zoo.load("test_resnet", pretrained=False, num_classes=2, image_size=32)


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `time.sleep`, which returns at once."""
    monkeypatch.setattr("time.sleep", (recorded := []).append)
    return recorded


@pytest.mark.parametrize(
    ("route", "faults"),
    [
        *((route, [503]) for route in ("/validate-yaml", "/repos/create", "/commit/", "/models/me/mine")),
        ("/validate-yaml", [503, None, None]),  # The third request is that of `create_commit`.
        ("/commit/", [429, 502, 500]),
        *((route, [fault]) for route in ("/repos/create", "/commit/") for fault in ("drop", "lose")),
        ("whoami", ["drop"]),
    ],
)
def test_transient_errors_are_retried_into_one_commit(route, faults, small_model, hub_server, delays):
    hub_server.transient_errors[route] = list(faults)
    result = small_model.push_to_hub("me/mine", license="mit")
    assert not hub_server.transient_errors[route] and hub_server.get_files("me/mine") == result.files
    assert list(hub_server.repos["me/mine"]["commits"])[1:] == [result.commit]
    if all(isinstance(fault, int) for fault in faults):
        assert delays == [30] * len(faults)


def test_retry_after_may_be_a_date(small_model, hub_server, delays):
    hub_server.transient_errors["/commit/"], hub_server.retry_after = [503], formatdate(time.time() + 300, usegmt=True)
    small_model.push_to_hub("me/mine")
    assert delays == [pytest.approx(270, abs=30)]


def test_failed_push_deletes_only_the_empty_repository_that_it_created(small_model, hub_server, delays):
    hub_server.add_commit("me/existing", {".gitattributes": b""}, private=True)
    hub_server.route_errors = {"/commit/": (503, "Down")}
    for repository in ("me/new", "me/existing"):
        with pytest.raises(zoo.ZooError, match=r"HTTP 503.*Try again later"):
            small_model.push_to_hub(repository)
    assert list(hub_server.repos) == ["me/existing"] and delays == [1, 2, 4, 8, 16] * 2

    def add_file():
        hub_server.add_commit("me/new", {"notes.txt": b"From someone else."})
        hub_server.route_errors = {"/commit/": (403, "Quota")}

    hub_server.route_errors, hub_server.before_commit = {}, add_file
    with pytest.raises(zoo.ZooError, match="Quota"):
        small_model.push_to_hub("me/new")
    assert hub_server.get_files("me/new").keys() == {"notes.txt"}


def test_push_removes_the_training_record_of_the_replaced_model(small_model, hub_server):
    untrained_spec = small_model.spec
    small_model.spec = replace(untrained_spec, trained_on=TrainingRecord(np.arange(5001, 5003) ** 5))
    small_model.push_to_hub("me/mine")
    hub_server.add_commit("me/mine", {"notes.txt": b"Mine."})
    small_model.spec = untrained_spec
    small_model.push_to_hub("me/mine")
    assert hub_server.get_files("me/mine").keys() == {"notes.txt", "README.md", "config.json", "model.safetensors"}


def inherit_license(model, license):
    model.spec = replace(model.spec, provenance="pretrained", base_model="timm/parent", license=license)
    return model


def test_noncommercial_license_is_kept_and_cannot_be_replaced(small_model, hub_server):
    model = inherit_license(small_model, "cc-by-nc-4.0")
    for options in ({"license": "mit"}, {"card": "---\nlicense: mit\n---\nMine."}, {"license": "mit", "dry_run": True}):
        with pytest.raises(zoo.ZooError, match=r"mit .* would replace cc-by-nc-4\.0.*timm/parent"):
            model.push_to_hub("me/mine", **options)
    assert not hub_server.repos
    assert get_licenses(model.push_to_hub("me/mine", card="# Mine").files) == ("cc-by-nc-4.0",) * 2
    hub_server.add_commit("me/mine", {"README.md": b"---\nlicense: mit\n---\n# Mine"})
    with pytest.raises(zoo.ZooError, match="in the card of me/mine on the Hub"):
        model.push_to_hub("me/mine")
    files = model.push_to_hub("me/agreed", license="other").files
    assert b"- Licence: other\n- Licence of the pretrained weights: cc-by-nc-4.0\n" in files["README.md"]
    with pytest.raises(zoo.ZooError, match=r"would replace cc-by-nc-4\.0"):
        zoo.load("me/agreed").push_to_hub("me/copy", license="mit")


@pytest.mark.parametrize("parent_license", ["unknown", None])
def test_weights_without_a_stated_license_never_get_one_silently(parent_license, small_model, hub_server, capsys):
    inherit_license(small_model, "apache-2.0").push_to_hub("me/mine")
    model = inherit_license(small_model, parent_license)
    assert get_licenses(model.push_to_hub("me/mine").files) == (parent_license,) * 2
    for options in ({"license": "mit"}, {}):  # The second push finds the license in the card on the Hub.
        capsys.readouterr()
        files = model.push_to_hub("me/mine", **options).files
        assert "weights with no stated license" in capsys.readouterr().err
        assert b"- Licence: mit\n- Licence of the pretrained weights: not stated\n" in files["README.md"]


def test_chosen_license_outlasts_later_pushes(small_model, hub_server, capsys):
    model = inherit_license(small_model, "apache-2.0")
    model.push_to_hub("me/mine", license="cc-by-nc-4.0")
    assert get_licenses(model.push_to_hub("me/mine").files) == ("cc-by-nc-4.0",) * 2
    assert "permission" not in capsys.readouterr().err
    assert get_licenses(zoo.load("me/mine").push_to_hub("me/mine", license="mit").files) == ("mit", "mit")
    assert "under the license cc-by-nc-4.0" in capsys.readouterr().err
