import pytest

from harness.cluster import Cluster


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["redis", "broker"])
def either_queue(request):
    with Cluster(request.param) as cluster:
        yield cluster
