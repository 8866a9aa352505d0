from harness.cluster import wait_for
from headrace_queue.dispatcher import Dispatcher
from headrace_queue.jobs import Job, Settings, Text
from tests.pool.support import await_jobs, complete, in_background, open_request
from tests.support.clients import error_of, sdk, user


def test_priorities_order_the_queue(cluster):
    gateway, finished, requests = cluster.gateway("--model", "cheap"), [], []
    for number, tier in enumerate(["flex", "auto", "priority"], 1):
        requests.append(in_background(complete, gateway, 20, service_tier=tier))
        requests[-1].add_done_callback(lambda _, tier=tier: finished.append(tier))
        await_jobs(gateway, 0, queued=number)
    cluster.cheap_worker("--max-sequences", 1)
    wait_for(lambda: len(finished) == 3)
    assert finished == ["priority", "auto", "flex"]


def test_a_low_priority_ages_past_new_arrivals(monkeypatch):
    dispatcher = Dispatcher("redis://127.0.0.1:1", 1, 1)  # never connects

    def rank(arrival_s, head_start_s):
        monkeypatch.setattr(dispatcher.pool, "now_s", lambda: arrival_s)
        (flight,) = dispatcher.submit(
            "m", [Job("j", Text("x"), Settings(), 0)], print, head_start_s
        )
        return flight.score

    assert rank(59, 30) < rank(0, -30) < rank(61, 30)


def test_a_full_queue_is_a_429(either_queue):
    gateway = either_queue.gateway("--model", "cheap", "--max-queued", 2)
    with open_request(gateway, n=2):
        await_jobs(gateway, 0, queued=2)
        reply = complete(gateway)
        assert (error_of(reply, 429)["code"], reply.headers["retry-after"]) == ("queue_full", "1")
        await_jobs(gateway, 0, queued=2)


def test_a_conversation_returns_to_the_worker_that_has_it(either_queue):
    for _ in range(3):
        either_queue.cheap_worker("--step-ms", 1)
    gateway = either_queue.gateway()
    gateway.await_workers(3)
    for topic in "1234":
        messages, before = [user(topic * 100)], 0
        for _ in range(4):
            answer = sdk(gateway).chat.completions.create(
                model="cheap", messages=messages, max_tokens=1
            )
            assert answer.usage.prompt_tokens_details.cached_tokens >= before // 16 * 16
            messages, before = (
                [*messages, answer.choices[0].message, user("9" * 40)],
                answer.usage.prompt_tokens,
            )


def test_a_job_reserved_for_a_dead_worker_goes_to_another(cluster):
    doomed, _ = cluster.cheap_worker(), cluster.cheap_worker()
    gateway = cluster.gateway()
    gateway.await_workers(2)
    doomed.crash()
    assert complete(gateway, prompt=[[token] for token in range(3, 23)]).is_success
    assert gateway.metric("headrace_resumed_jobs_total") == 0


def test_several_models_behind_one_port(cluster):
    for name in ("cheap", "team/other"):
        cluster.cheap_worker("--model", name)
    gateway = cluster.gateway()
    gateway.await_workers(2)
    assert [model.id for model in sdk(gateway).models.list()] == ["cheap", "team/other"]
    assert complete(gateway, model="team/other").json()["model"] == "team/other"
    assert "cheap, team/other" in error_of(complete(gateway, model="third"), 404)["message"]
