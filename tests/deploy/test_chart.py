"""The rendered chart, against the real command line. scripts/test-chart adds an API server."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer
import yaml

from harness.batches import jsonl, submit
from harness.cluster import ROOT, Cluster, Gateway, free_port, wait_for
from headrace.cli import app
from tests.deploy.support import SEVERAL_GPUS, render, template
from tests.support.clients import sdk
from tests.support.models import TINY

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")

SECRET = {"admin-key": "admin", "redis-password": "sesame", "redis-url": "redis://elsewhere:6379"}


def pod(objects, component):
    kind = "StatefulSet" if component == "redis" else "Deployment"
    return objects[kind, f"pool-{component}"]["spec"]["template"]["spec"]


def container(objects, component):
    """As the kubelet would run it: with the Secret read, and each $(VARIABLE) filled in."""
    (spec,) = pod(objects, component)["containers"]
    variables = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for variable in spec["env"]:
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        if source is None:
            variables[variable["name"]] = expand(variable["value"])
        elif not source.get("optional"):
            variables[variable["name"]] = SECRET[source["key"]]
    return spec | {"env": variables, "args": [expand(word) for word in spec["args"]]}


def flags(objects, component):
    """What our command line makes of a container's arguments and variables."""
    spec = container(objects, component)
    name, *arguments = spec["args"]
    command = typer.main.get_command(app).commands[name]
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in spec["env"].items():
            patch.setenv(variable, value)
        parsed = command.make_context(name, arguments).params
    # A misspelt variable would be ignored in silence.
    for variable, value in spec["env"].items():
        if variable.startswith("HEADRACE_"):
            assert parsed[variable.removeprefix("HEADRACE_").lower()] == value
    return parsed


@pytest.fixture(scope="module")
def example():
    return render({})


def test_the_example_is_understood_by_the_command_line(example):
    gateway, chat, embed = (flags(example, c) for c in ("gateway", "worker-chat", "worker-embed"))
    assert list(gateway["model"]) == ["chat", "embed"]
    assert gateway["admin_key"] == "admin"
    assert (chat["quantize"], chat["max_total_tokens"], chat["device"]) == ("int4", 32768, "cuda")
    assert (embed["served_model_name"], embed["device"]) == (["embed"], "cpu")
    assert {f["redis_url"] for f in (gateway, chat, embed)} == {"redis://:sesame@pool-redis:6379"}
    assert container(example, "worker-chat")["resources"] == {"limits": {"nvidia.com/gpu": 1}}
    assert container(example, "worker-embed")["resources"] == {}


def test_the_example_for_several_gpus_gives_them_to_one_container():
    objects = render({"models.large": yaml.safe_load(SEVERAL_GPUS)["models"]["large"]})
    worker = container(objects, "worker-large")
    assert flags(objects, "worker-large")["tensor_parallel_size"] == 2
    assert worker["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    mounts = {mount["mountPath"]: mount["name"] for mount in worker["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod(objects, "worker-large")["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_an_outside_redis_replaces_the_charts():
    objects = render({"redis.external": True})
    assert not [name for _, name in objects if "redis" in name]
    for component in ("gateway", "worker-chat"):
        assert flags(objects, component)["redis_url"] == SECRET["redis-url"]


def test_grace_periods_outlast_the_timeouts():
    objects = render({"gateway.drainTimeout": 1_000_000, "models.chat.cordonTimeout": 2_000_000})
    _, pause = container(objects, "gateway")["lifecycle"]["preStop"]["exec"]["command"]
    needed = {
        "gateway": flags(objects, "gateway")["drain_timeout"] + int(pause),
        "worker-chat": flags(objects, "worker-chat")["cordon_timeout"],
        "worker-embed": flags(objects, "worker-embed")["cordon_timeout"],
    }
    assert list(needed.values()) == [1_000_010, 2_000_000, 600]
    for component, seconds in needed.items():
        assert pod(objects, component)["terminationGracePeriodSeconds"] == seconds + 10


def test_the_keys_file_is_mounted_so_that_it_is_updated(example):
    (mount,) = container(example, "gateway")["volumeMounts"]
    (volume,) = pod(example, "gateway")["volumes"]
    (item,) = volume["secret"]["items"]
    assert "subPath" not in mount
    assert str(flags(example, "gateway")["keys_file"]) == f"{mount['mountPath']}/{item['path']}"


def test_a_model_overrides_the_defaults_even_with_false_and_zero():
    objects = render(
        {
            "worker.autoscaling": {"enabled": True, "minReplicas": 2},
            "models.chat.autoscaling.minReplicas": 0,
            "models.embed.autoscaling.enabled": False,
            "models.embed.replicas": 0,
        }
    )
    assert objects["ScaledObject", "pool-worker-chat"]["spec"]["minReplicaCount"] == 0
    assert "replicas" not in objects["Deployment", "pool-worker-chat"]["spec"]
    assert ("ScaledObject", "pool-worker-embed") not in objects
    assert objects["Deployment", "pool-worker-embed"]["spec"]["replicas"] == 0


def test_names_and_numbers_reach_the_worker_as_written():
    name, sampling = "Org/Model-1.5B:#é", '{"temperature": 0.5}'
    arguments = ["--cache-tokens", 1_000_000, "--override-generation-config", sampling]
    objects = render({"models.chat.name": name, "models.chat.args": arguments})
    chat = flags(objects, "worker-chat")
    assert chat["served_model_name"] == [name]
    assert (chat["cache_tokens"], chat["override_generation_config"]) == (1_000_000, sampling)
    assert name in flags(objects, "gateway")["model"]


def test_redis_has_the_settings_of_redis_conf(example):
    arguments = container(example, "redis")["args"]
    given = dict(zip(arguments[::2], arguments[1::2], strict=True))
    words = shlex.split((ROOT / "queue/redis.conf").read_text(), comments=True)
    wanted = {f"--{name}": value for name, value in zip(words[::2], words[1::2], strict=True)}
    assert given == wanted | {"--requirepass": "sesame", "--dir": "/data"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"models": {"chat": None, "embed": None}}, "No model was given"),
        ({"models.other.replicas": 1}, "models.other has no `model`"),
        ({"models.Qwen_3.model": "a"}, '"Qwen_3" in models becomes part of pods\' names'),
        ({"models.embed.name": "chat"}, 'are both named "chat"'),
        ({"models.chat.replica": 2}, "replica"),
        ({"models.chat.cordonTimeout": "10m"}, "cordonTimeout"),
        ({"gateway.drainTimeout": None}, "drainTimeout"),
        ({"worker.autoscaling.jobsPerWorker": None}, "jobsPerWorker"),
        ({"models.chat.autoscaling.minReplicas": 9}, "above its maxReplicas of 8"),
        ({"worker.image": ""}, "built from workers/Dockerfile"),
        ({"gateway.args": ["--drain-timeout=900"]}, "Set gateway.drainTimeout instead"),
        ({"models.chat.args": ["--cordon-timeout", 900]}, "Set cordonTimeout instead"),
    ],
)
def test_a_fault_in_the_values_is_named(settings, words):
    result = template(settings)
    assert result.returncode == 1
    assert words in result.stderr


class Node:
    """Runs the chart's containers as processes, with loopback and a folder for their own."""

    def __init__(self, cluster, objects):
        self.cluster, self.objects = cluster, objects
        self.port = free_port()
        self._changes = {
            "pool-redis:6379": f"127.0.0.1:{cluster.redis_port}",
            "0.0.0.0": "127.0.0.1",
            "--port=8000": f"--port={self.port}",
            "/etc/headrace/keys.toml": str(cluster.keys_file(team=1)),
            '"/data"': f'"{cluster.folder}"',
        }

    def container(self, component):
        text = json.dumps(container(self.objects, component))
        for old, new in self._changes.items():
            text = text.replace(old, new)
        spec = json.loads(text)
        spec["env"]["PATH"] = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
        return spec

    def start(self, component, *extra):
        spec = self.container(component)
        program = spec.get("command", ["headrace"])
        return self.cluster.spawn(*program, *spec["args"], *extra, **spec["env"])

    def passes(self, component, probe):
        spec = self.container(component)
        program, *arguments = spec[probe]["exec"]["command"]
        port = ["-p", str(self.cluster.redis_port)] if component == "redis" else []
        result = subprocess.run([program, *port, *arguments], env=os.environ | spec["env"])
        return result.returncode == 0

    def demand(self, component):
        """What KEDA's metrics-api scaler would read."""
        (trigger,) = self.objects["ScaledObject", f"pool-{component}"]["spec"]["triggers"]
        login = self.objects["TriggerAuthentication", trigger["authenticationRef"]["name"]]
        (token,) = login["spec"]["secretTargetRef"]
        path = trigger["metadata"]["url"].removeprefix("http://pool-gateway.default.svc:8000")
        reply = self.gateway.http.get(
            path, headers={"Authorization": f"Bearer {SECRET[token['key']]}"}
        )
        query = re.fullmatch(
            r'(\w+)\.#\((\w+)=="(.+)"\)\.(\w+)', trigger["metadata"]["valueLocation"]
        )
        array, field, value, wanted = query.groups()
        return next(row[wanted] for row in reply.json()[array] if row[field] == value)


@pytest.fixture(scope="module")
def node():
    tiny = {"model": str(TINY), "device": "cpu"}
    objects = render({"worker.autoscaling.enabled": True, "models.tiny": tiny})
    with Cluster(None) as cluster:
        node = Node(cluster, objects)
        node.start("redis", "--bind", "127.0.0.1", "--port", cluster.redis_port)
        wait_for(lambda: node.passes("redis", "readinessProbe"))
        cluster.redis_url = node.container("gateway")["env"]["HEADRACE_REDIS_URL"]
        node.gateway = Gateway(node.start("gateway"), node.port, "team")
        wait_for(lambda: node.gateway.http.get("/health").is_success)
        yield node


def test_a_request_wakes_a_group_from_zero(node):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert node.gateway.http.get(node.container("gateway")[probe]["httpGet"]["path"]).is_success
    assert not node.passes("worker-tiny", "startupProbe")
    assert node.demand("worker-tiny") == 0

    with ThreadPoolExecutor() as threads:
        create = sdk(node.gateway).completions.create
        reply = threads.submit(
            create, model="tiny", prompt="Hello", max_tokens=3, extra_body={"ignore_eos": True}
        )
        wait_for(lambda: node.demand("worker-tiny") == 1)
        worker = node.start("worker-tiny")
        assert reply.result().usage.completion_tokens == 3

    wait_for(lambda: node.passes("worker-tiny", "startupProbe"))
    assert node.passes("worker-tiny", "readinessProbe")
    wait_for(lambda: node.demand("worker-tiny") == 0)
    worker.terminate()
    assert worker.wait(60) == 0


def test_batch_lines_count_as_demand_while_they_wait_and_while_they_run(node):
    line = {"model": "chat", "prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True}
    submit(node.gateway, jsonl([line] * 5))
    wait_for(lambda: node.demand("worker-chat") == 5)

    def is_split():
        health = node.gateway.http.get("/admin/health", headers={"Authorization": "Bearer admin"})
        (chat,) = [model for model in health.json()["models"] if model["name"] == "chat"]
        return chat["workers"] and 0 < chat["queued_batch_lines"] < 5

    node.cluster.cheap_worker("--model", "chat", "--max-sequences", 2, "--step-ms", 100)
    wait_for(is_split)
    wait_for(lambda: node.demand("worker-chat") == 5)
    assert node.demand("worker-embed") == 0
