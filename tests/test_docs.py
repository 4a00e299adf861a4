"""Runs the manual's `python` and `bash` blocks. Its `sh` and `py` blocks need files or hardware that tests lack."""

import re
import shlex
import shutil

import pytest
import torch
import torchvision
from manual_pages import DOCS_DIRECTORY, find_code_blocks, start_hub_server
from support import ROOT, run_python, vectors

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.training import defaults
from zoo.utils.config_utils import apply_overrides

# serving.md and the tutorials have their own test modules.
PAGES = [ROOT / "README.md", *sorted(set(DOCS_DIRECTORY.glob("*.md")) - {DOCS_DIRECTORY / "serving.md"})]
OPTIONAL_MODULES = {
    "backbone.md": "segmentation_models_pytorch",
    "performance.md": "openvino",
    "predicting.md": "onnxruntime",
    "scaling.md": "tensorboard",
}


@pytest.fixture
def docs_directory(tmp_path, monkeypatch, request):
    """Change to a directory with the files that the examples name, and limit every run to one epoch."""
    start_hub_server(request, ["resnet18.a1_in1k", "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.copy(draw_shapes("photos", per_class=2) / "circle" / "000.png", "cat.jpg")
    case = vectors.read_case(ROOT / "tests" / "reference" / "cbam-cbam_resnet18.json")
    vectors.write_checkpoint(case, tmp_path / "checkpoint.pth.tar")
    torch.save(torchvision.models.resnet18().state_dict(), "my_resnet.pth")
    zoo.load("se_resnet18", labels=["circle", "square", "triangle"]).save_pretrained("runs/trained")
    resolve_defaults = defaults.resolve_defaults

    def limit_epochs(*arguments):
        return apply_overrides(resolve_defaults(*arguments), {"trainer.max_epochs": 1})

    monkeypatch.setattr(defaults, "resolve_defaults", limit_epochs)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python", "bash")], ids=lambda p: p.name
)
def test_examples_run(page, docs_directory, run_cli):
    pytest.importorskip(OPTIONAL_MODULES.get(page.name, "zoo"))
    namespace = {}
    for language, code in find_code_blocks(page, "python", "bash"):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            exit_code, _, stderr = run_cli(*arguments)
            assert (program, exit_code) == ("zoo", 0), f"{line}\n{stderr}"


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))],
    ids=lambda page: page.name,
)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_architecture_guide_names_existing_files():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", (ROOT / "docs" / "architecture.md").read_text())
    assert (
        paths and [path for path in paths if not (ROOT / path).exists() and not any(ROOT.glob(f"zoo/**/{path}"))] == []
    )


def test_readme_table_matches_the_manifest(tmp_path):
    for name in ("README.md", "weights_manifest.json"):
        shutil.copy(ROOT / name, tmp_path)
    run_python(ROOT / "scripts" / "weights.py", "--manifest", tmp_path / "weights_manifest.json", "grafts")
    assert (tmp_path / "README.md").read_text() == (ROOT / "README.md").read_text()


def test_architecture_guide_shows_the_current_eca_source():
    source = (ROOT / "zoo" / "attention" / "eca.py").read_text()
    assert source[source.index("import math") :] in (ROOT / "docs" / "architecture.md").read_text()
