"""Runs each Python snippet of the documentation as a program on two ranks."""

import re

import pytest
from launching import HERE, PYTHON, hvrun

ROOT = HERE.parent.parent
SNIPPETS = {
    f"{page.stem}_{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


def test_the_snippets_are_found():
    assert "python_1" in SNIPPETS


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, tmp_path):
    done = hvrun(2, PYTHON, "-c", SNIPPETS[name] + "print('reached the end')", cwd=tmp_path)
    assert done.stdout.count("reached the end") == 2
