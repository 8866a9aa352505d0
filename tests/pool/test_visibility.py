import os
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.pool.support import await_jobs, complete, open_request
from tests.support.clients import headrace

NAME = "<img src=x onerror=alert(1)>[bold]"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_metrics(cluster):
    cluster.cheap_worker()
    gateway = cluster.gateway("--model", "cheap")
    for prompt in ([9] * 40, [9] * 40, "private words" * 40_000):
        complete(gateway, 5, prompt=prompt)
    gateway.await_workers(1)
    expected = {
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "output_tokens_total": 10,
        "queue_wait_seconds_count": 2,
        "first_token_seconds_count": 2,
        "per_token_seconds_count": 2,
        'errors_total{kind="context_length_exceeded"}': 1,
        'workers{model="cheap",state="ready"}': 1,
        "redis_up": 1,
    }
    assert {name: gateway.metric(f"headrace_{name}") for name in expected} == expected
    assert not any("private words" in process.log for process in cluster.processes)


def test_status(cluster):
    cluster.cheap_worker("--model", NAME)
    gateway = cluster.gateway()
    gateway.await_workers(1)
    for source in (["--url", gateway.url, "--api-key", "key"], ["--redis-url", cluster.redis_url]):
        shown = headrace("status", *source, "--this-host")
        assert shown.returncode == 0
        assert all(word in shown.stdout for word in (NAME, gateway.workers()[0]["id"], "0 of 256"))
    assert "--admin-key" in headrace("status", "--url", gateway.url).stdout


def test_the_admin_page(cluster, tmp_path):
    worker = cluster.cheap_worker("--model", NAME)
    gateway = cluster.gateway()
    gateway.await_workers(1)
    with sync_playwright() as playwright, open_request(gateway, model=NAME, n=8):
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        page, requested, dialogs = browser.new_page(), [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
        page.goto(f"{gateway.url}/admin")
        expect(page.get_by_role("status")).to_contain_text("No key was given")

        page.get_by_label("Admin key").fill("key")
        await_jobs(gateway, 8)
        expect(page.locator("#workers")).to_contain_text(NAME)
        expect(page.locator("#throughput strong")).not_to_have_text("0")
        page.get_by_label("Prompt").fill("Hello")
        page.get_by_role("button", name="Send").click()
        messages = [{"role": "user", "content": "Hello"}]
        same = gateway.http.post(
            "/v1/chat/completions", json={"model": NAME, "messages": messages, "max_tokens": 256}
        )
        expect(page.locator("#answer")).to_have_text(
            same.json()["choices"][0]["message"]["content"]
        )
        page.screenshot(path=tmp_path / "admin.png")

        markup = '{"choices": [{"delta": {"content": "<img src=x>"}}]}'
        page.route(
            "**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {markup}\n\n")
        )
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_have_text("<img src=x>")
        assert page.locator("img").count() == 0

        page.get_by_role("button", name="Drain").click()
        expect(page.locator("#workers tr")).to_have_count(0)
    assert (worker.wait(10), dialogs) == (0, ["confirm"])
    assert all(url.startswith(gateway.url) for url in requested)
