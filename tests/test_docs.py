import os
import re
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def labels(picture):
    """Where they stand depends on the machine's fonts."""
    return sorted(re.findall(r">([^<]+)</text>", picture.read_text()))


def run_code_of(page, folder):
    (folder / "page.py").write_text("\n".join(blocks(page, "python")))
    run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


# That of tensors.md is run by tests/tensors, where PyTorch is installed.
WITH_CODE = [page for page in PAGES if blocks(page, "python") and page.name != "tensors.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    run = run_code_of(page, tmp_path)
    for picture in tmp_path.glob("*.svg"):
        assert labels(picture) == labels(page.parent / picture.name)
    if page.name == "README.md":
        assert blocks(page, "text")[0] in run.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "bash")], ids=lambda p: p.name)
def test_the_commands_of_a_page_run(page, tmp_path):
    """Those marked `sh` need the reader's own files."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["bash", "-ec", "\n".join(blocks(page, "bash"))]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
