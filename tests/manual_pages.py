"""Helper functions for the tests that run the manual's examples."""

import re
import shutil

import huggingface_hub
from support import ROOT

import zoo

DOCS_DIRECTORY = ROOT / "docs"


def find_code_blocks(page, *languages):
    """Return the (language, code) pair of each code block of `page` that is in one of `languages`."""
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save_file_block(code, directory):
    """Write `code` to the file in `directory` that its first line names, as in `# serve.py`."""
    (directory / re.match(r"# (\w+\.\w+)\n", code)[1]).write_text(code)


def start_hub_server(request, parents):
    """Return the `hub_server` fixture, with the pretrained weights of `parents` in its client's cache."""
    for name in parents:
        zoo.load(name)  # Download into the real cache, before the loopback Hub replaces it.
    real_cache = huggingface_hub.constants.HF_HUB_CACHE
    server = request.getfixturevalue("hub_server")
    for repository in (f"models--timm--{name}" for name in parents):
        destination = f"{huggingface_hub.constants.HF_HUB_CACHE}/{repository}"
        shutil.copytree(f"{real_cache}/{repository}", destination, symlinks=True)
    return server
