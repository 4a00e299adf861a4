"""Failures of the ranks that a notebook starts. tests/training/test_notebook.py has the successful runs."""

import os
import signal
import time

import pytest

import zoo
from zoo.utils import launcher

pytestmark = pytest.mark.slow


def test_first_exception_is_raised_with_its_class_and_blocked_ranks_are_killed(monkeypatch):
    class LocalError(Exception):
        pass

    def run_rank():
        if os.environ["RANK"] == "1":
            raise LocalError("bad batch")
        time.sleep(1000)

    monkeypatch.setattr(launcher, "_EXIT_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(LocalError, match=r"(?s)bad batch.*Raised on rank 1"):
        launcher.run_on_new_ranks(run_rank, 2, None)


def test_killed_rank_is_reported():
    with pytest.raises(zoo.ZooError, match="Rank 0 was killed by SIGKILL"):
        launcher.run_on_new_ranks(lambda: os.kill(os.getpid(), signal.SIGKILL), 1, None)
