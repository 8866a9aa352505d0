import pytest

from tests.split.ranks import Ranks


@pytest.fixture(scope="package")
def two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="package")
def four_ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory)
    yield ranks
    ranks.stop()
