"""The model card: its example, and the merge of its generated text with the user's edits."""

import json
import re
import shlex
import tarfile
import tomllib
from dataclasses import replace

import pytest
import yaml
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, run_finetune, run_python

import zoo
from zoo.weights.card_merge import Card
from zoo.weights.model_card import refresh_card, render_card
from zoo.weights.serialization import save_model
from zoo.weights.state_dict import gather_weights


@pytest.fixture(scope="module")
def base_spec():
    spec = zoo.load("test_resnet", pretrained=False, labels=["cat", "dog"], image_size=32).spec
    return replace(spec, provenance="pretrained", base_model="timm/parent", license="apache-2.0")


@pytest.fixture
def save_scored(base_spec, tmp_path):
    """A function that saves new weights with a given accuracy, and returns the model as `zoo.load` reads it."""

    def save_scored_model(top1, directory=tmp_path / "model", **fields):
        directory.mkdir(exist_ok=True)
        model = zoo.Classifier(replace(base_spec, **fields))
        save_model(directory, model.spec, gather_weights(model), {"val": {"top1": top1, "samples": 40}})
        return zoo.load(directory)

    return save_scored_model


def replace_once(text, *replacements):
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    return text


EDITS = (
    ("license: apache-2.0", "# Agreed with legal.\nlicense: cc-by-4.0\ndatasets: [me/pets]"),
    ("tags:\n", "tags:\n- pets\n"),
    ("name: The model's own data", "name: Pets"),
    ("# test_resnet\n", "# Pet classifier\n\nTrained on my {{ own }} photos of 猫.\n"),
    ("validation images.\n", "validation images.\n- 55.00% top-1 on 9 test images.\n"),
    ("## Classes", "## Limits\n\n| a |\n| - |\n\n```\nonly pets\n\n```\n\n## Classes"),
)


def test_save_updates_generated_entries_and_keeps_each_edit(save_scored, tmp_path):
    save_scored(80)
    readme = tmp_path / "model" / "README.md"
    readme.write_text(replace_once(readme.read_text(), *EDITS))
    save_scored(91, labels=("cat", "fox"))
    save_scored(91, tmp_path / "unedited", labels=("cat", "fox"))
    expected = replace_once(
        (tmp_path / "unedited" / "README.md").read_text(), *EDITS, (": apache-2.0\n- L", ": cc-by-4.0\n- L")
    )
    assert readme.read_text().partition("<!--")[0] == expected.partition("<!--")[0]


def test_push_keeps_edits_made_on_the_hub_even_during_the_upload(save_scored, hub_server):
    text = save_scored(80).push_to_hub("me/mine").files["README.md"].decode()
    # The Hub's metadata editor is JavaScript, which writes 80.0 as 80.
    edited = replace_once(text, *EDITS, ("value: 80.0", "value: 80"))

    def edit_card():
        hub_server.before_commit = lambda: None
        hub_server.add_commit("me/mine", {"README.md": edited.encode()})

    hub_server.before_commit = edit_card
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        save_scored(91).push_to_hub("me/mine")
    text = hub_server.get_files("me/mine")["README.md"].decode()
    assert all(new in text for _, new in EDITS) and "# test_resnet" not in text
    assert "- 91.00% top-1" in text and "80.00%" not in text and "- Licence: cc-by-4.0" in text
    assert [(result.dataset_name, result.metric_value) for result in ModelCard(text).data.eval_results] == [
        ("Pets", 91)
    ]
    assert zoo.load("me/mine").spec.license == "cc-by-4.0"


def test_edits_in_the_directory_and_on_the_hub_are_merged(save_scored, hub_server, run_cli, tmp_path):
    readme = (directory := tmp_path / "model") / "README.md"

    def get_remote_card():
        return hub_server.get_files("me/mine")["README.md"].decode()

    save_scored(80)
    edits = ("## Use", "A tpyo.\n\nDeleted on the Hub.\n\n## Use"), ("print(model", "print('Mine', model")
    readme.write_text(replace_once(readme.read_text(), *edits))
    assert run_cli("push", directory, "me/mine")[0] == 0
    edited = replace_once(get_remote_card(), ("Deleted on the Hub.\n\n", ""), ("## Classes", "Hub text.\n\n## Classes"))
    hub_server.add_commit("me/mine", {"README.md": edited.encode()})
    readme.write_text(replace_once(readme.read_text(), ("A tpyo.", "A typo.")))
    save_scored(91).push_to_hub("me/mine")
    expected = replace_once(edited, ("A tpyo.", "A typo."), ("80.00%", "91.00%"), ("value: 80.0", "value: 91.0"))
    assert get_remote_card().partition("<!--")[0] == expected.partition("<!--")[0]
    assert expected.count("```python") == 1 and 'zoo.load("me/mine")' in expected
    save_scored(95, tmp_path / "another run").push_to_hub("me/mine")
    assert get_remote_card().partition("<!--")[0] == expected.replace("91.0", "95.0").partition("<!--")[0]


def test_card_of_other_weights_is_not_published(save_scored, tmp_path):
    model = save_scored(80)
    with (tmp_path / "model" / "README.md").open("a") as file:
        file.write("About the saved weights.")
    assert b"About the saved" in model.push_to_hub("me/mine", dry_run=True).files["README.md"]
    model.net.fc.bias.data += 1
    assert b"About the saved" not in model.push_to_hub("me/mine", dry_run=True).files["README.md"]


def test_card_written_by_the_user_is_unchanged_and_an_empty_one_is_filled(save_scored, hub_server, tmp_path):
    own_card = b"---\r\nlicense:   mit\r\n---\r\n# Mine\r\n\r\n- 55.00% top-1 on 9 test images.\r\n"
    (tmp_path / "model").mkdir()
    (readme := tmp_path / "model" / "README.md").write_bytes(own_card)
    hub_server.add_commit("me/own", {"README.md": own_card}, private=True)
    assert save_scored(80).push_to_hub("me/own").files["README.md"] == own_card == readme.read_bytes()
    hub_server.add_commit("me/empty", {"README.md": b"---\nlicense: mit\n---\n"}, private=True)
    card = ModelCard(save_scored(80).push_to_hub("me/empty").files["README.md"].decode())
    assert card.data.license == "mit" and "80.00% top-1" in card.text


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda card: card.replace(b"\n", b"\r\n") + b"Caf\xe9.\r\n", b"-->\r\nCaf\xe9.\r\n"),
        (lambda card: b"\xef\xbb\xbf" + card + b"Mine.", b"Mine."),
        (lambda card: card.partition(b"<!--")[0] + b"Mine.", b"Mine."),
        (lambda card: card.partition(b"# test_resnet")[0] + b"Mine.", b"---\n\nMine."),
        (
            lambda card: card.replace(b"tags:\n", b"tags: &tags\n", 1).replace(b"\n---", b"\nown: *tags\n---", 1),
            b"own:",
        ),
    ],
    ids=["windows", "byte order mark", "comment deleted", "only metadata kept", "alias"],
)
def test_no_figure_goes_stale_after_an_unusual_edit(edit, kept, save_scored, tmp_path):
    save_scored(80.5)
    readme = tmp_path / "model" / "README.md"
    readme.write_bytes(edit(readme.read_bytes()))
    save_scored(91.5)
    card = readme.read_bytes()
    assert kept in card and b"80.5" not in card and b"value: 91.5" in card and card.count(b"## Accuracy") <= 1


def test_unreadable_card_is_kept_by_save_and_rejected_by_push(save_scored, tmp_path, run_cli):
    save_scored(80)
    readme = tmp_path / "model" / "README.md"
    readme.write_text(replace_once(readme.read_text(), ("tags:", "unclosed: [\ntags:")))
    save_scored(91)
    assert "unclosed: [\n" in readme.read_text() and "91.00%" in readme.read_text()
    assert "invalid YAML" in run_cli("push", readme.parent, "me/mine", "--dry-run")[2]
    readme.write_text(replace_once(readme.read_text(), ("unclosed: [\n", "")))
    save_scored(91)
    assert [result.metric_value for result in ModelCard(readme.read_text()).data.eval_results] == [91]
    readme.write_bytes(b"# Mine\nCaf\xe9")
    assert "not valid UTF-8 on line 2" in run_cli("push", readme.parent, "me/mine", "--dry-run")[2]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_cards_of_released_formats_are_updated(version, base_spec):
    generated = Card.parse(render_card(base_spec, "none", True))
    with tarfile.open(ROOT / "tests" / "formats" / f"format-{version}.tar.xz") as archive:
        texts = [archive.extractfile(member).read().decode() for member in archive if member.name.endswith("README.md")]
    assert texts
    for text in texts:
        for note in ("", "My words.\n\n"):
            card = refresh_card(Card.parse(text.replace("## Use", f"{note}## Use")), generated, None)
            assert card.body.replace("```\n<!--", "```\n\n<!--") == generated.body.replace("## Use", f"{note}## Use")
            assert yaml.safe_load(card.format().split("---")[1]).keys() == generated.metadata.keys()
            assert card.keys >= generated.keys and len(card.keys - generated.keys) == bool(note)


USER_LINES = st.sampled_from(
    ["Mine.", "---", "## Use", "- Input: 32 px, crop", "  indented  ", "<!-- a -->", "```x```"]
)


@given(insertions=st.lists(st.tuples(st.integers(0, 30), USER_LINES), max_size=8))
def test_refresh_changes_only_the_figure_whatever_was_inserted(insertions, base_spec):
    def render_with_insertions(top1):
        spec = replace(base_spec, metrics={"val": {"top1": top1, "samples": 40}})
        generated = Card.parse(render_card(spec, "none", True))
        blocks = ["".join(block) for block in generated.blocks.values()]
        for index, line in insertions:
            blocks.insert(index, f"\n\n{line}")
        return generated, replace(generated, body="".join(blocks))

    (old, old_edited), (new, new_edited) = map(render_with_insertions, (80, 91))
    assert refresh_card(old_edited, old, None).body == old_edited.body
    assert refresh_card(old_edited, new, None).body == new_edited.body


def test_second_run_in_a_directory_updates_the_edited_card(shapes_directory, tmp_path):
    options = {"pretrained": False, "labels": ["a", "b"]}
    zoo.load("test_resnet", **options).save_pretrained(out := tmp_path / "run")
    with (out / "README.md").open("a") as file:
        file.write("My words.")
    model = run_finetune(shapes_directory, out, overwrite=True)
    for text in ((out / "README.md").read_text(), model.push_to_hub("me/a", dry_run=True).files["README.md"].decode()):
        assert text.endswith("My words.") and "test_resnet" not in text and "No accuracy" not in text
        assert f"{json.loads((out / 'metrics.json').read_text())['top1']:.2f}% top-1" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"labels": ["cat", "dog"]}, "cat"),
        ({"labels": ["cat"], "task": "multi", "in_chans": 5}, "cat"),
        ({"num_classes": 0}, "tensor"),
    ],
)
def test_example_runs_as_written(options, expected, hub_server, tmp_path, monkeypatch, capsys):
    model = zoo.load("se_test_resnet", pretrained=False, image_size=32, **options)
    model.save_pretrained(saved := tmp_path / "saved")
    pushed_card = model.push_to_hub("me/mine").files["README.md"].decode()
    for directory, card in ((saved, (saved / "README.md").read_text()), (tmp_path, pushed_card)):
        monkeypatch.chdir(directory)
        exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///home/me/zoo", "dir_info": {}}, "."),
        ({"url": "file:///home/me/zoo", "vcs_info": {"vcs": "git", "commit_id": "ab12"}}, "."),
        (
            {"url": "https://me:secret@example.org/me/zoo.git", "vcs_info": {"vcs": "git", "commit_id": "ab12"}},
            "git+https://example.org/me/zoo.git@ab12",
        ),
    ],
)
def test_install_command_names_the_source_of_the_installed_package(origin, expected, base_spec, tmp_path, monkeypatch):
    """pip records `origin` in direct_url.json, as PEP 610 specifies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (record := tmp_path / f"{project['name'].replace('-', '_')}-1.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    card = render_card(base_spec, "none", True)
    assert shlex.split(re.search("```sh\n(.*?)```", card, re.DOTALL)[1]) == ["pip", "install", expected]
    assert f"Python {project['requires-python'].removeprefix('>=')} or later" in card


def test_example_imports_the_module_that_registers_the_block(tmp_path):
    (tmp_path / "my_blocks.py").write_text(
        "import torch, zoo\n"
        "@zoo.register_block('scale')\n"
        "class Scale(torch.nn.Conv2d):\n"
        "    def __init__(self, channels):\n"
        "        super().__init__(channels, channels, 1)\n"
    )
    script = "import zoo, my_blocks; zoo.load('scale_test_resnet', False, labels=['cat', 'dog']).save_pretrained('.')"
    run_python("-c", script, cwd=tmp_path)
    example = re.search("```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1]
    assert "cat" in run_python("-c", example, cwd=tmp_path).stdout
