import os
import shutil
import subprocess
import sysconfig

import pytest

from tests.support import ROOT

# Or recording would make a key in the home folder.
os.environ.setdefault("SPECAUDIT_KEY", "tests")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working folder, with this environment's programs on the path."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.delenv("CI_PROJECT_DIR", raising=False)
    # These tests start many processes, which need neither other plugins nor a fresh compile.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p specaudit.pytest_plugin")
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return folder


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """What a user would fetch, as a git repository of one commit, tagged v0."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "action.yml", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "specaudit", folder / "specaudit", ignore=ignore)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add"], ["tag", "v0"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """Whoever runs the tests may have colour forced, or be on GitHub Actions."""
    for name in list(os.environ):
        if name in ("FORCE_COLOR", "NO_COLOR") or name.startswith("GITHUB_"):
            monkeypatch.delenv(name)
