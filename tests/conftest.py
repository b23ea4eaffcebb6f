import os

import pytest


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """Whoever runs the tests may have colour forced, or be on GitHub Actions."""
    for name in list(os.environ):
        if name in ("FORCE_COLOR", "NO_COLOR") or name.startswith("GITHUB_"):
            monkeypatch.delenv(name)
