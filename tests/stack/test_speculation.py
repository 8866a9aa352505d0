"""Predictions and drafts, as clients and operators see them."""

import signal

import pytest

from harness.cluster import Cluster, wait_for
from tests.support.clients import error_of, sdk, user
from tests.support.docs import code_blocks
from tests.support.models import SMOL

ASKED = {"messages": [user("Count from 1 to 30.")], "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def pool():
    with Cluster() as cluster:
        gateway = cluster.gateway()
        workers = [cluster.worker(SMOL, "--device", "cpu")]
        cluster.worker(SMOL, "--device", "cpu", "--speculate", "off", "--served-model-name", "off")
        gateway.await_workers(2)
        yield gateway, cluster, workers


def ask(gateway, model, content, **fields):
    prediction = {"type": "content", "content": content} if content else None
    return sdk(gateway).chat.completions.create(
        model=model, prediction=prediction, **ASKED, **fields
    )


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_a_prediction_changes_the_usage_and_the_metrics_but_not_the_text(pool):
    gateway = pool[0]
    plain = ask(gateway, "off", None)
    text, length = plain.choices[0].message.content, plain.usage.completion_tokens
    assert counts(plain.usage) == (None, None)

    parts = [{"type": "text", "text": text}, {"type": "text", "text": " and so on"}]
    replies = [ask(gateway, model, parts) for model in (SMOL, "off")]
    assert [reply.choices[0].message.content for reply in replies] == [text] * 2
    assert [reply.usage.completion_tokens for reply in replies] == [length] * 2
    assert counts(replies[0].usage) == counts(replies[1].usage)
    assert counts(replies[0].usage) == (pytest.approx(length, abs=1), 3)
    assert counts(ask(gateway, SMOL, "Something else entirely.").usage) == (0, 4)

    def total(name, model):
        return gateway.metric(f'headrace_{name}_tokens_total{{model="{model}"')

    wait_for(lambda: 0 < total("accepted", SMOL) <= total("drafted", SMOL))
    assert total("drafted", "off") == 0


def test_a_predicted_stream_outlives_its_worker(pool):
    gateway, cluster, workers = pool
    text = ask(gateway, "off", None).choices[0].message.content
    prediction = text[: len(text) // 2] + " something else"
    expected = counts(ask(gateway, "off", prediction).usage)

    stream = ask(gateway, SMOL, prediction, stream=True, stream_options={"include_usage": True})
    chunks = [next(stream) for _ in range(3)]
    workers.pop().send_signal(signal.SIGKILL)
    workers.append(cluster.worker(SMOL, "--device", "cpu"))
    chunks += stream
    assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == text
    assert counts(chunks[-1].usage) == expected
    assert gateway.metric("headrace_resumed_jobs_total") == 1


@pytest.mark.parametrize("prediction", ["text", {"type": "content"}, {"type": "file"}], ids=str)
def test_a_malformed_prediction_is_refused(pool, prediction):
    body = {"model": SMOL, "prediction": prediction, **ASKED}
    reply = pool[0].http.post("/v1/chat/completions", json=body)
    assert error_of(reply, 400)["param"].startswith("prediction")


def test_the_example_in_the_docs_runs(pool, capsys):
    exec("".join(code_blocks("speculation.md", "python")), {"client": sdk(pool[0])})
    assert int(capsys.readouterr().out) > 0
