"""The check at start-up that a Redis can do all that we will ask of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import redis

from headrace_queue.broker.server import NAME as BROKER
from headrace_queue.connection import REDIS_ERRORS, RedisUnusable, connect, redacted
from headrace_queue.outages import READ_ONLY, UNREACHABLE, diagnose

OLDEST_VERSION = (6, 2)

_GRANT = "Give the user these permissions: ~hr1:* ~hrs:* &hr1:* +@all -@dangerous +info"


def _examples(name: str, commands: str) -> list[list[str]]:
    """A well-formed use of each command, with `name` for its key or channel."""
    return [command.replace("@", name).split() for command in commands.split(",")]


WORKER_COMMANDS = _examples(
    "hr1:check",
    "TIME, PUBLISH @ 0, SUBSCRIBE @, GET @, GETDEL @, PEXPIRE @ 0, HSET @ 0 0, HGETALL @, HDEL @ 0,"
    "EXISTS @, SADD @ 0, ZADD @ 0 0, ZCARD @, ZRANGE @ 0 0, ZPOPMIN @, BZPOPMIN @ 1",
)
GATEWAY_COMMANDS = _examples(
    "hr1:check",
    "TIME, PUBLISH @ 0, SUBSCRIBE @, SET @ 0, DEL @, EXISTS @, PEXPIRE @ 0, PTTL @, INCRBY @ 0,"
    "HGETALL @, HDEL @ 0, SMEMBERS @, SREM @ 0, ZADD @ 0 0, ZCARD @, ZRANGE @ 0 0, ZREM @ 0,"
    "ZMSCORE @ 0, ZREMRANGEBYSCORE @ 0 0",
) + _examples(
    "hrs:check",
    "EVAL return 1 @, GET @, SETBIT @ 0 0, UNLINK @, EXPIRE @ 0, EXPIREAT @ 0, RPUSH @ 0,"
    "LRANGE @ 0 0, HGET @ 0, HSET @ 0 0, HINCRBY @ 0 0, ZRANGEBYSCORE @ 0 0",
)


def check(url: str, commands: Sequence[list[str]] = ()) -> Mapping[str, Any]:
    """The server's description of itself, if it can carry the queue and allows `commands`."""
    where = f"Redis at {redacted(url)}"
    try:
        with connect(url) as client:
            client.ping()  # INFO is answered even while it still reads its data
            info: Any = client.info()
            _check_server(where, info)
            refused = _refused(client, commands) if info.get("server_name") != BROKER else []
    except redis.AuthenticationError as error:
        raise RedisUnusable(
            f"{where} refused the login: {error} Give its password in the URL, "
            "as in redis://:PASSWORD@host:6379, with any @ : / # or % percent-encoded."
        ) from error
    except redis.exceptions.NoPermissionError as error:
        raise RedisUnusable(f"{where} refused a command: {error}. {_GRANT}") from error
    except REDIS_ERRORS as error:
        trouble = diagnose(error)
        if trouble is not UNREACHABLE:
            raise RedisUnusable(f"{where} cannot be used. {trouble.message}") from error
        raise RedisUnusable(
            f"Cannot reach {where}: {str(error).rstrip('.')}. Start it, or correct --redis-url."
        ) from error
    if refused:
        raise RedisUnusable(f"{where} does not let this user run {', '.join(refused)}. {_GRANT}")
    return dict(info)


def _check_server(where: str, info: Mapping[str, Any]) -> None:
    version = str(info.get("redis_version", "0"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VERSION:
        raise RedisUnusable(f"{where} is version {version}. Use 6.2 or newer.")
    mode = info.get("redis_mode") or info.get("server_mode", "standalone")  # Valkey's name for it
    if mode != "standalone":
        raise RedisUnusable(
            f"{where} is in {mode} mode. Give a single server's URL, or "
            "redis+sentinel://host:26379/SERVICE."
        )
    if info.get("role") == "slave":
        raise RedisUnusable(f"{where} cannot be used. {READ_ONLY.message}")


def _refused(client: redis.Redis, commands: Sequence[list[str]]) -> list[str]:
    """Redis checks a command as it joins a transaction. This one is discarded, so none is run."""
    if not commands:
        return []
    connection: Any = client.connection_pool.get_connection()
    connection.send_command("MULTI")
    connection.read_response()
    refused = []
    for command in commands:
        connection.send_command(*command)
        try:
            connection.read_response()
        except redis.ResponseError as error:
            forbidden = isinstance(error, redis.exceptions.NoPermissionError)
            if forbidden or "unknown command" in str(error):
                refused.append(command[0])
    connection.disconnect()
    return list(dict.fromkeys(refused))
