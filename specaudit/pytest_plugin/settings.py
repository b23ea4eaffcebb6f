"""The configuration and the baseline of one pytest run."""

from pathlib import Path

import pytest

from specaudit.auditor.baseline import open_baseline
from specaudit.config import FailOn, load_config


class Settings:
    """Found from where pytest was started, whichever folder a test has moved to."""

    def __init__(self, run: pytest.Config) -> None:
        started_in = run.invocation_params.dir

        def path(option: str) -> Path | None:
            given: str | None = run.getoption(option)
            return None if given is None else started_in / Path(given).expanduser()

        start = started_in if started_in.is_relative_to(run.rootpath) else run.rootpath
        self.config = load_config(path("specaudit_config"), start)
        self.updating: bool = run.getoption("specaudit_update_baseline")
        self.baseline = open_baseline(self.config, path("specaudit_baseline"), create=self.updating)
        self.fail_on: FailOn | None = run.getoption("specaudit_fail_on")
        self.journals = path("specaudit_journals")
