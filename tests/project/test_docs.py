"""Runs the commands and snippets of the manual, and follows its links.

A block that can't run here has a comment on the line before it: `excerpt of PATH`,
which is checked, `run by TEST`, or `not run: REASON`.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)```", re.S)
# What the snippets take for granted.
PRELUDE = "import torch, onnx2fx\nimage = torch.rand(1, 3, 32, 32)\n"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    text = re.sub(r"`[^`\n]*`", "", text)  # `layers[:5](x)` is no link
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ]
            assert anchor in slugs


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@each_page
def test_commands_and_snippets_run(page, tmp_path):
    script = []
    for note, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if note.startswith("excerpt of "):
            source = (ROOT / note.removeprefix("excerpt of ")).read_text(
                encoding="utf-8"
            )
            assert squeezed(code) in squeezed(source)
        elif note.startswith("run by "):
            assert note in (ROOT / note.removeprefix("run by ")).read_text("utf-8")
        elif note.startswith("not run: "):
            continue
        elif language == "python" and (name := re.match(r"# (\w+\.py)\n", code)):
            (tmp_path / name[1]).write_text(code)
        elif language == "python":
            script.append(code)
        elif language == "sh":
            script += [as_python(line) for line in code.splitlines()]
    if code := "\n".join(filter(None, script)):
        model = runpy.run_path(str(ROOT / "examples/quickstart.py"))["build_model"]()
        for name in re.findall(r"[\w/-]+\.onnx\b", code):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            onnx.save(model, tmp_path / name)
        subprocess.run([sys.executable, "-c", PRELUDE + code], cwd=tmp_path, check=True)


def as_python(line):
    """Commands of onnx2fx run. Those of `dev.py` must exist; CI runs them itself."""
    match shlex.split(line, comments=True):
        case ["onnx2fx", *arguments]:
            return f"import onnx2fx.cli\nassert onnx2fx.cli.main({arguments!r}) == 0"
        case ["python", "dev.py", task, *_]:
            assert runpy.run_path(str(ROOT / "dev.py"))["commands"](task, [])
        case words:
            assert not words, f"say why this isn't run: {line}"
    return ""


def squeezed(text):
    return re.sub(r"\s+", " ", text).strip()
