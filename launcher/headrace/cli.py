"""The `headrace` command."""

import asyncio
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from headrace import client_commands, roles, vllm
from headrace.client_commands import OWN_VARIABLES
from headrace.on_demand.catalog import is_on_demand, read_catalog
from headrace.options import (
    DemandFlags,
    GatewayFlags,
    LogFlags,
    ModelFlags,
    WorkerFlags,
    with_flag_groups,
)
from headrace.process import CommandFailed, command, on_stop, report_started

app = typer.Typer(
    help="Serves quantized language models behind OpenAI's API.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long flags short in a terminal of 80 columns
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.add_typer(client_commands.app)

Model = Annotated[
    str | None, typer.Argument(help="A hub id, a folder or a GGUF file.", envvar="HEADRACE_MODEL")
]
MoreModels = Annotated[
    list[str] | None, typer.Argument(help="With several, each starts when a request waits for it.")
]
ModelId = Annotated[str | None, typer.Option(help="Another way to give MODEL.")]
RedisUrl = Annotated[str, typer.Option(help="redis://, rediss:// or redis+sentinel://.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _models(model: str | None, model_id: str | None, more: list[str] | None = None) -> list[str]:
    if model and model_id and model != model_id:
        raise CommandFailed(f"Both {model} and --model-id {model_id} were given. Give one.")
    first = model or model_id
    return [first, *(more or ())] if first else []


@app.command(context_settings=OWN_VARIABLES)
@with_flag_groups
def serve(
    *,
    context: typer.Context,
    model: Model = None,
    more_models: MoreModels = None,
    model_id: ModelId = None,
    redis_url: Annotated[
        str | None, typer.Option(help="Default: a private one is started.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Where a private Redis keeps stored data.")
    ] = None,
    http: GatewayFlags,
    worker: WorkerFlags,
    demand: DemandFlags,
    logs: LogFlags,
) -> None:
    """Run a gateway, as many workers as the GPUs hold (or one on the CPU), and Redis.

    It takes the usual flags of `vllm serve` too.
    """
    with command("serve", logs.log_json, logs.debug):
        from headrace.serve import serve

        context.ensure_object(vllm.Translation).report()
        models = _models(model, model_id, more_models)
        serve(models, redis_url, data_dir, http, worker, demand, logs)


@app.command(context_settings=OWN_VARIABLES)
@with_flag_groups
def gateway(
    *,
    redis_url: RedisUrl,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A model to queue for before any worker has it. Repeatable."),
    ] = None,
    http: GatewayFlags,
    logs: LogFlags,
) -> None:
    """Serve OpenAI's API from a pool of workers."""
    with command("gateway", logs.log_json, logs.debug):
        roles.run_gateway(roles.gateway_settings(http, redis_url, model or []))


@app.command(context_settings=OWN_VARIABLES)
@with_flag_groups
def worker(
    *,
    context: typer.Context,
    model: Model = None,
    more_models: MoreModels = None,
    model_id: ModelId = None,
    redis_url: RedisUrl,
    flags: WorkerFlags,
    demand: DemandFlags,
    logs: LogFlags,
) -> None:
    """Join a pool, and run one model on one device or more, or several on demand."""
    with command("worker", logs.log_json, logs.debug):
        context.ensure_object(vllm.Translation).report()
        models = _models(model, model_id, more_models)
        entries = read_catalog(models, flags, demand)
        if is_on_demand(models, demand):
            from headrace.on_demand.host import offer_models

            offer_models(entries, redis_url, demand, logs)
        else:
            from headrace.ranks import run_worker

            run_worker(models[0], redis_url, flags, logs)


@app.command(context_settings=OWN_VARIABLES)
@with_flag_groups
def doctor(
    *,
    model: Model = None,
    model_id: ModelId = None,
    redis_url: Annotated[str | None, typer.Option(help="A Redis to check.")] = None,
    flags: ModelFlags,
    logs: LogFlags,
) -> None:
    """Say what this machine can run, and how a model would fit, without fetching its weights."""
    with command("doctor", logs.log_json, logs.debug):
        from headrace.doctor import doctor

        doctor(next(iter(_models(model, model_id)), None), redis_url, flags)


@app.command(context_settings=OWN_VARIABLES, hidden=True)
def broker(port: Annotated[int, typer.Option()], password: Annotated[str, typer.Option()]) -> None:
    """The stand-in for Redis that `serve` runs where there is none."""
    with command("broker"):
        from headrace_queue.broker.server import Broker

        on_stop(lambda: os._exit(0))
        report_started()
        asyncio.run(Broker(password).serve(port))


def main() -> None:
    # Kubernetes gives every pod this variable if its namespace has a Service named headrace.
    if os.environ.get("HEADRACE_PORT", "").startswith("tcp://"):
        del os.environ["HEADRACE_PORT"]
    translation = vllm.translate(sys.argv[1:], os.environ)
    app(translation.arguments, prog_name="headrace", obj=translation)
