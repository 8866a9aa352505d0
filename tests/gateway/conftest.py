import pytest

from harness.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as cluster:
        cluster.cheap_worker("--step-ms", 0, "--cache-tokens", 2048)
        yield cluster


@pytest.fixture(scope="package")
def gateway(cluster):
    gateway = cluster.gateway()
    gateway.await_workers(1)
    return gateway
