from contextlib import closing

import pytest

from fusetune.runners.workers import Nursery
from tests.support.commands import Project


@pytest.fixture(scope="session")
def nursery():
    with closing(Nursery()) as started:
        yield started


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
