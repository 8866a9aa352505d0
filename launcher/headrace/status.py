"""`headrace status`: the pool, as a table."""

import asyncio
import socket
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace.process import CommandFailed
from headrace_gateway.admin.health import describe_models
from headrace_queue.connection import connect_async
from headrace_queue.pool import Pool
from headrace_queue.preflight import check


def status(url: str, key: str | None, redis_url: str | None, this_host: bool) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    if redis_url:
        check(redis_url)
        models = asyncio.run(_from_redis(redis_url))
    else:
        models = _from_gateway(url, key)
    if not models:
        console.print("No worker has joined the pool.")
    for model in models:
        console.print(
            f"{model['name']}: {model['queued']} queued, and {model['queued_batch_lines']} batch "
            "lines"
        )
        table = Table("Worker", "Host", "State", "Device", "Jobs", "Cache used", box=None)
        for card in model["workers"]:
            jobs, cache = f"{card['jobs']} of {card['max_sequences']}", f"{card['cache_used']:.0%}"
            table.add_row(
                *map(Text, (card["id"], card["host"], _state(card), card["device"], jobs, cache))
            )
        idle = "Not loaded: it starts on demand." if model.get("on_demand") else "No workers."
        console.print(table if model["workers"] else f"  {idle}")
        if model.get("adapters"):
            console.print(f"  Adapters: {', '.join(model['adapters'])}")
        if model.get("on_demand") and model["error"]:
            console.print(f"  It cannot start: {model['error']}")
        elif model.get("note"):
            console.print(f"  {model['note']}")
        for card in model["workers"]:
            if card["error"]:
                console.print(f"{card['id']} could not start: {card['error']}")
            for name, adapter in card.get("adapters", {}).items():
                if adapter["error"]:
                    console.print(f"{card['id']} could not load {name}: {adapter['error']}")
    ready_hosts = {c["host"] for model in models for c in model["workers"] if c["state"] == "ready"}
    ready_hosts.update(host for model in models for host in model.get("offered_by", ()))
    if this_host and socket.gethostname() not in ready_hosts:
        raise CommandFailed(f"No worker on {socket.gethostname()} is ready.")


def _state(card: dict[str, Any]) -> str:
    if card["state"] == "starting":
        return f"starting: {card['phase']}"
    return "cordoned" if card.get("cordoned") else str(card["state"])


async def _from_redis(url: str) -> list[dict[str, Any]]:
    async with connect_async(url) as redis:
        pool = Pool(redis)
        for _ in range(3):  # to learn of the adapters, then of the queues, and then count those
            await pool.refresh()
        return describe_models(pool)


def _from_gateway(url: str, key: str | None) -> list[dict[str, Any]]:
    address = url.rstrip("/").removesuffix("/v1") + "/admin/health"
    try:
        reply = httpx.get(address, headers={"Authorization": f"Bearer {key}"} if key else {})
        if reply.status_code in (401, 403):
            raise CommandFailed(f"{address} needs the admin key. Give it with --admin-key.")
        health = reply.raise_for_status().json()
        models, redis = list(health["models"]), health["redis"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise CommandFailed(
            f"No gateway answers at {address}: {error}. Give its --url, or a --redis-url."
        ) from error
    if not redis["connected"]:
        raise CommandFailed(f"The gateway cannot use Redis: {redis['error']}")
    return models
