import pytest

from harness.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    with Cluster("durable") as cluster:
        cluster.cheap_worker("--step-ms", 1)
        yield cluster


@pytest.fixture(scope="package")
def gateway(cluster):
    (keys := cluster.folder / "keys.toml").write_text(
        '[other]\nkey = "other"\n[small]\nkey = "small"'
    )
    gateway = cluster.gateway("--keys-file", keys, "--storage-cap-mb", 8)
    gateway.await_workers(1)
    return gateway
