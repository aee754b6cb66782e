"""The Python blocks of each page run as they stand, top to bottom, in an empty folder."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}.py"  # A real file, since `explore` reads the call from its source.
    script.write_text(script_of(page), encoding="utf-8")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    monkeypatch.setattr(sys, "path", [str(empty), *sys.path])
    torch.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")
