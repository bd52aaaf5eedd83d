import pytest

from tests.experiment.runs import SMALL, train


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """The folder of an unbroken one-process run, for others to be compared with."""
    folder = tmp_path_factory.mktemp("small") / "run"
    train(None, *SMALL, f"output={folder}")
    return folder
