"""The manual's Python snippets run, its excerpts of IR are true, and its links lead somewhere."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support.paths import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    if snippets := re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        subprocess.run([sys.executable, ROOT / "examples" / "make_model.py", "."], check=True)
        exec("\n".join(snippets), {"x": np.load("input.npy")})
    dumped = " ".join(" ".join(path.read_text().split()) for path in tmp_path.glob("stages/*"))
    for excerpt in re.findall(r"```ir\n(.*?)```", text, re.DOTALL):
        assert " ".join(excerpt.split()) in dumped
