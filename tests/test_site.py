"""Builds the manual's site in strict mode, and checks its HTML."""

import inspect
import shutil
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from support import ROOT, run_python

import zoo
import zoo.attention

pytest.importorskip("zensical")


class PageParser(HTMLParser):
    """Collects the element IDs, the links and the URLs of the loaded resources of one HTML file."""

    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.resources = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.ids.add(attributes.get("id"))
        if url := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.resources).append(url)


@pytest.mark.slow
def test_site_is_complete_and_self_contained(tmp_path):
    for name in ("configs", "docs", "scripts", "zoo"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(lambda path: path.is_file(), ROOT.iterdir()):
        shutil.copy(path, tmp_path)
    process = run_python(tmp_path / "scripts" / "build_site.py")
    assert "griffe" not in process.stderr  # Strict mode ignores its warnings about docstrings.

    site = tmp_path / "site"
    pages = {path: PageParser(path) for path in site.rglob("index.html")}
    for path, page in pages.items():
        assert "<p>Args:" not in path.read_text("utf-8"), path
        assert not [url for url in page.resources if urlsplit(url).netloc], path
        for url in (url for url in map(urlsplit, page.links + page.resources) if not url.scheme):
            target = (path.parent / unquote(url.path)).resolve()
            target = target / "index.html" if target.is_dir() else target
            assert target.is_file() and (not url.fragment or url.fragment in pages[target].ids), (path, url)

    documented = set().union(*(page.ids for page in pages.values()))
    public = {f"{module.__name__}.{name}" for module in (zoo, zoo.attention) for name in module.__all__}
    assert public - documented == set()
    reference = (site / "docs/api/training/index.html").read_text("utf-8")
    assert [
        name for name in inspect.signature(zoo.finetune).parameters if f"<code>{name}</code>" not in reference
    ] == []
    assert "auto_epochs" in (site / "configs/finetune.yaml/index.html").read_text("utf-8")


def test_navigation_lists_every_page():
    navigation = (ROOT / "mkdocs.yml").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f" {page}\n" not in navigation] == []
