import json
import os
import subprocess
from collections import Counter, defaultdict

from anthropic import Anthropic
from openai import DefaultHttpxClient, OpenAI

from harness.cluster import HEADRACE
from headrace_queue.storage.usage import COUNTS


def sdk(gateway, key=None):
    return OpenAI(
        base_url=f"{gateway.url}/v1",
        api_key=key or gateway.key or "none",
        max_retries=0,
        timeout=120,
        http_client=DefaultHttpxClient(trust_env=False),
    )


def claude(gateway, key=None):
    return Anthropic(base_url=gateway.url, api_key=key or gateway.key, max_retries=0, timeout=120)


def events(reply):
    """The JSON events of a streamed httpx reply."""
    return (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def recorded(gateway):
    """Usage by key and model. Days are added up, since a test may run over midnight."""
    totals = defaultdict(Counter)
    for row in gateway.http.get("/admin/usage").raise_for_status().json()["data"]:
        totals[row["key"], row["model"]].update({count: row[count] for count in COUNTS})
    return totals


def user(content):
    return {"role": "user", "content": content}


def headrace(*arguments, **options):
    """Runs the command to its end, with standard error mixed into the output."""
    return subprocess.run(
        [*HEADRACE, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
        **options,
    )


def last_words(*arguments, **environment):
    result = headrace(*arguments, env=os.environ | environment)
    assert result.returncode == 1
    assert "Traceback" not in result.stdout
    return ("\n" + result.stdout).rpartition("\nError: ")[2]
