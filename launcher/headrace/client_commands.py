"""The commands that use a pool, where the rest run one."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from headrace.options import LogFlags, MediaDomains, WorkerFlags, with_flag_groups
from headrace.process import command

app = typer.Typer()
OWN_VARIABLES = {"auto_envvar_prefix": "HEADRACE"}  # else they would hold the command's name too

USUAL_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(help="A gateway to ask.")]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        "--api-key",
        envvar=["HEADRACE_ADMIN_KEY", "HEADRACE_API_KEY"],
        help="Its admin key.",
    ),
]


@app.command(context_settings=OWN_VARIABLES)
def status(
    url: Url = USUAL_URL,
    admin_key: AdminKey = None,
    redis_url: Annotated[str | None, typer.Option(help="Ask this Redis instead.")] = None,
    this_host: Annotated[
        bool, typer.Option("--this-host", help="Fail unless a worker on this host is ready.")
    ] = False,
) -> None:
    """Show the pool's queues and workers."""
    with command("status"):
        from headrace.status import status

        status(url, admin_key, redis_url, this_host)


@app.command(context_settings=OWN_VARIABLES)
def chat(
    question: Annotated[
        list[str] | None, typer.Argument(help="Ask this, with any piped input, and exit.")
    ] = None,
    url: Url = USUAL_URL,
    api_key: Annotated[str | None, typer.Option(help="A key that it accepts.")] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Default: the only one served.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Default: the server's.", min=0, max=2)
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in one answer.", min=1)
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="Such as none, low or high, for a model that reasons.")
    ] = None,
) -> None:
    """Talk to a server from the terminal."""
    with command("chat"), suppress(BrokenPipeError):
        from headrace.chat import chat

        settings = {
            "temperature": temperature,
            "max_tokens": max_tokens,
            "reasoning_effort": reasoning_effort,
        }
        chat(url, api_key, model, system, settings, " ".join(question or ()))


@app.command(context_settings=OWN_VARIABLES)
@with_flag_groups
def run_batch(
    *,
    model: Annotated[
        str, typer.Argument(help="A hub id, a folder or a GGUF file.", envvar="HEADRACE_MODEL")
    ],
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Results. Any already there are kept.")
    ],
    allowed_media_domains: MediaDomains = None,
    worker: WorkerFlags,
    logs: LogFlags,
) -> None:
    """Answer a file of requests, with no server.

    After an interruption, the same command carries on.
    """
    with command("batch", logs.log_json, logs.debug):
        from headrace.batch.run import run_batch

        run_batch(model, input_file, output_file, tuple(allowed_media_domains or ()), worker, logs)


@app.command(context_settings=OWN_VARIABLES)
def usage(
    url: Url = USUAL_URL,
    admin_key: AdminKey = None,
    start: Annotated[
        datetime | None,
        typer.Option(help="The first day, in UTC. Default: 30 days in all.", formats=["%Y-%m-%d"]),
    ] = None,
    end: Annotated[
        datetime | None, typer.Option(help="The last day. Default: today.", formats=["%Y-%m-%d"])
    ] = None,
    by: Annotated[
        str, typer.Option(help="What gets a row: any of day, key and model, with commas between.")
    ] = "day,key,model",
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
) -> None:
    """Show requests and tokens by day, key and model."""
    with command("usage"), suppress(BrokenPipeError):
        from headrace.usage import usage

        usage(url, admin_key, start, end, by, csv)
