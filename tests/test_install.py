"""The package as users install it."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.environments import install

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT],
        check=True,
    )
    return next(folder.glob("*.whl"))


def git_url(folder):
    shutil.copytree(ROOT / "beam_io", folder / "beam_io")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=test"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_outside_the_checkout(tmp_path, temporary, source):
    programs = install(tmp_path / "env", source(tmp_path / "source"))
    before = set(temporary.iterdir())
    outcome = subprocess.run(
        [programs / "beam-io", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.count("Checked: the store equals its sources") == 2
    assert set(temporary.iterdir()) == before
