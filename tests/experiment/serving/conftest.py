from functools import cache

import pytest

from tests.experiment.serving.shop import train_shop


@pytest.fixture(scope="session")
def shop_run(tmp_path_factory):
    """Gives the run of a task. Its training files are gone, and it has no export."""

    @cache
    def run_of(task):
        folder = train_shop(tmp_path_factory.mktemp("shop") / task, task)
        for suffix in ".csv", ".shelves":
            folder.with_suffix(suffix).unlink()
        return folder

    return run_of
