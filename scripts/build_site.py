"""Builds the manual's site in site/, and fails on a broken link. It needs the `docs` extra."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES_DIRECTORY = ROOT / "build" / "pages"
_RELATIVE_LINK = re.compile(r"(?<=\]\()[^):#]+(?=\))")
_LEXERS = {".py": "python", ".yaml": "yaml", ".sh": "bash", ".sbatch": "bash", ".toml": "toml", "": "text"}


def format_source_file(path: Path, heading_level: int) -> str:
    """Return the Markdown of a heading with the name of `path`, and a code block with its content."""
    heading = f"{'#' * heading_level} `{path.relative_to(ROOT).as_posix()}`"
    return f"{heading}\n\n`````{_LEXERS.get(path.suffix, 'text')}\n{path.read_text('utf-8')}`````\n"


def copy_link_target(page: Path, link: str) -> str:
    """Copy the target of a relative `link` in `page` to `PAGES_DIRECTORY`, and return the link for the site.

    A source file, or a directory of them, becomes a page, because a browser would download the file.
    """
    target = (page.parent / link).resolve(strict=True)
    if target.suffix == ".md":
        return link
    destination = PAGES_DIRECTORY / target.relative_to(ROOT)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix not in _LEXERS:
        shutil.copyfile(target, destination)
        return link
    if target.is_dir():
        sections = [format_source_file(path, 2) for path in sorted(target.iterdir()) if path.is_file()]
        text = "\n".join([f"# `{target.name}/`\n", *sections])
    else:
        text = format_source_file(target, 1)
    Path(f"{destination}.md").write_text(f"---\nsearch:\n  exclude: true\n---\n\n{text}", "utf-8")
    return f"{link.rstrip('/')}.md"


def copy_page(page: Path) -> None:
    """Copy `page` and the files that it links to, at their paths in the repository, to `PAGES_DIRECTORY`."""
    parts = re.split(r"(?ms)(^```.*?^```)", page.read_text("utf-8"))  # The odd indices are code blocks.
    parts[::2] = [_RELATIVE_LINK.sub(lambda link: copy_link_target(page, link[0]), part) for part in parts[::2]]
    destination = PAGES_DIRECTORY / page.relative_to(ROOT)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text("".join(parts), "utf-8")


def main() -> None:
    shutil.rmtree(PAGES_DIRECTORY, ignore_errors=True)
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")):
        copy_page(page)
    shutil.copy(ROOT / "docs" / "site.css", PAGES_DIRECTORY / "docs")
    sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--clean"], cwd=ROOT))


if __name__ == "__main__":
    main()
