"""Every flag, declared once. Each also reads the variable HEADRACE_<FLAG>."""

import inspect
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, CallbackParam, Context, Option


def _flag(help: str, *names: str, **rules: Any) -> Any:
    return Option(*names, help=help, **rules)


def _one_a_line(context: Context, flag: CallbackParam, given: list[str] | None) -> list[str] | None:
    """typer would split the variable at each space, and make every word of a key a key."""
    source = context.get_parameter_source(str(flag.name))
    if source and source.name == "ENVIRONMENT":
        given = os.environ[f"HEADRACE_{str(flag.name).upper()}"].splitlines()
    return [value for value in given or () if value] or None


def _json_object(given: str) -> str:
    try:
        value = json.loads(given)
    except ValueError as error:
        raise BadParameter(f"{given} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise BadParameter(f"{given} is not a JSON object.")
    return given


def _hosts(given: list[str] | None) -> list[str] | None:
    hosts = " ".join(given or ()).lower().replace(",", " ").split()
    for host in hosts:
        if re.search(r"[/*@]|^[^:]*:\d+$", host):
            raise BadParameter(f"{host} is not a host. Give whole names, such as cdn.example.com.")
    return hosts or None


MediaDomains = Annotated[
    list[str] | None, _flag("A host from which images may be fetched. Repeatable.", callback=_hosts)
]


@dataclass(frozen=True)
class GatewayFlags:
    host: Annotated[str, _flag("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, _flag("The port to listen on.", "--port", "-p", min=1, max=65535)] = 8000
    api_key: Annotated[
        list[str] | None,
        _flag("A key that clients must send. Repeatable.", callback=_one_a_line),
    ] = None
    keys_file: Annotated[Path | None, _flag("A TOML file of named keys and their limits.")] = None
    admin_key: Annotated[
        str | None, _flag("The key for /admin and /metrics. Default: --api-key.")
    ] = None
    cors_origins: Annotated[
        str, _flag("Origins whose pages may call the API, with commas between.")
    ] = ""
    allowed_media_domains: MediaDomains = None
    queue_timeout: Annotated[
        float, _flag("Seconds that a request may wait for a worker.", min=0.1)
    ] = 120
    max_queued: Annotated[
        int, _flag("Jobs of one key that may wait for one model; more get a 429.", min=1)
    ] = 4096
    drain_timeout: Annotated[
        float, _flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 600
    keep_alive_timeout: Annotated[
        int, _flag("Seconds that an idle connection stays open. Exceed the balancer's.", min=1)
    ] = 75
    share_prefix_cache: Annotated[
        bool, _flag("Let keys hit each other's cached prompts.", "--share-prefix-cache")
    ] = False
    affinity: Annotated[bool, _flag("Send a conversation to the worker that has it cached.")] = True
    storage_cap_mb: Annotated[int, _flag("Files and responses that one key may keep.", min=1)] = (
        2048
    )
    retention_days: Annotated[int, _flag("How long they are kept.", min=1, max=3650)] = 30


@dataclass(frozen=True)
class ModelFlags:
    revision: Annotated[str | None, _flag("A branch, tag or commit on the hub.")] = None
    quantize: Annotated[str | None, _flag("Quantize at load: int4, int8, nf4, fp4 or fp8.")] = None
    weight_only: Annotated[bool, _flag("Keep 16-bit activations with W8A8 checkpoints.")] = False
    fp8_activations: Annotated[
        bool, _flag("Use FP8 arithmetic for long prompts, with any quantized weights.")
    ] = False
    speculate: Annotated[
        Literal["auto", "off"], _flag("Draft tokens ahead when that is faster.")
    ] = "auto"
    dtype: Annotated[str | None, _flag("float16, bfloat16, or on a CPU float32.")] = None
    device: Annotated[
        str | None,
        _flag("cpu, cuda, cuda:N, or one for each rank with commas. Default: the GPUs, if any."),
    ] = None
    max_total_tokens: Annotated[
        int | None,
        _flag("The most prompt and output tokens in a request. Default: what fits.", min=2),
    ] = None
    max_input_tokens: Annotated[
        int | None,
        _flag(
            "The most prompt tokens in a request.",
            "--max-input-tokens",
            "--max-input-length",
            envvar=["HEADRACE_MAX_INPUT_TOKENS", "HEADRACE_MAX_INPUT_LENGTH"],
            min=1,
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[
        int | None, _flag("The most tokens in one step.", min=1)
    ] = None
    max_sequences: Annotated[
        int | None, _flag("The most jobs that run at once.", min=1, max=4096)
    ] = None
    cache_tokens: Annotated[
        int | None, _flag("The KV cache's size. Default: the free memory.", min=16)
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], _flag("fp8 halves the KV cache, and changes the text a little.")
    ] = "auto"
    gpu_memory_utilization: Annotated[
        float | None,
        _flag("The share of a GPU's memory to plan for. Default: what is free.", min=0.01, max=1),
    ] = None
    chat_template: Annotated[Path | None, _flag("A Jinja file, in place of the model's own.")] = (
        None
    )
    language_model_only: Annotated[
        bool, _flag("Leave the vision tower out, and refuse images.")
    ] = False
    mm_processor_kwargs: Annotated[
        str, _flag("Settings for resizing images, as JSON.", callback=_json_object)
    ] = "{}"
    lora: Annotated[
        list[str] | None,
        _flag("A LoRA adapter to serve, as NAME=PATH. Repeatable.", callback=_one_a_line),
    ] = None
    max_loras: Annotated[
        int | None,
        _flag("Slots for adapters. Default: two more than any that --lora gives.", min=0, max=1024),
    ] = None
    max_lora_rank: Annotated[
        int | None,
        _flag("The largest rank of an adapter. Default: of those given, or 16.", min=1, max=512),
    ] = None
    tensor_parallel_size: Annotated[
        int | None,
        _flag(
            "The GPUs that share one copy of the model. Default: the fewest on which it fits.",
            "--tensor-parallel-size",
            "-tp",
            "--num-shard",
            envvar=["HEADRACE_TENSOR_PARALLEL_SIZE", "HEADRACE_NUM_SHARD"],
            min=1,
        ),
    ] = None
    sharded: Annotated[
        Literal["true", "false"] | None,
        _flag("true splits the model over all GPUs; false never does.", case_sensitive=False),
    ] = None


@dataclass(frozen=True)
class WorkerFlags(ModelFlags):
    served_model_name: Annotated[
        list[str] | None,
        _flag("The name that clients use. Repeatable. Default: MODEL.", callback=_one_a_line),
    ] = None
    generation_config: Annotated[
        Literal["openai", "auto"],
        _flag("Whose sampling a silent request gets: OpenAI's, or with auto the model's."),
    ] = "openai"
    override_generation_config: Annotated[
        str, _flag("Sampling for silent requests, as JSON.", callback=_json_object)
    ] = "{}"
    default_chat_template_kwargs: Annotated[
        str, _flag("Variables for the chat template, as JSON.", callback=_json_object)
    ] = "{}"
    step_timeout: Annotated[
        float, _flag("Seconds after which a step counts as stuck.", min=0.1)
    ] = 120
    finish_timeout: Annotated[
        float,
        _flag("Seconds after SIGTERM in which to finish jobs, if the pool stops too.", min=0),
    ] = 0
    cordon_timeout: Annotated[
        float,
        _flag("Seconds after SIGTERM in which to finish jobs that no peer could resume.", min=0),
    ] = 25


@dataclass(frozen=True)
class DemandFlags:
    models_file: Annotated[
        Path | None, _flag("A TOML file of models to offer, each with its own flags.")
    ] = None
    idle_unload: Annotated[
        float | None, _flag("Stop a model that has been idle for so many seconds.", min=1)
    ] = None
    max_loaded: Annotated[
        int | None, _flag("The most models on one device. Default: as many as fit.", min=1)
    ] = None
    swap_after: Annotated[
        float, _flag("Seconds that a request waits before a busy model makes room for it.", min=0)
    ] = 20


@dataclass(frozen=True)
class LogFlags:
    log_json: Annotated[bool, _flag("Log lines of JSON.", "--log-json")] = False
    debug: Annotated[bool, _flag("Show tracebacks, even for known causes.", "--debug")] = False


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of a command's dataclass parameters, and passes it the dataclasses."""
    own = list(inspect.signature(command).parameters.values())
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    parameters = [p for p in own if p.name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]

    def flat(**values: Any) -> None:
        built = {
            name: group(**{f.name: values.pop(f.name) for f in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **built)

    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {p.name: p.annotation for p in parameters}
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


def as_environment(*groups: Any) -> dict[str, str]:
    """For a child process. Unlike its arguments, other users cannot read these."""
    return {
        f"HEADRACE_{field.name.upper()}": "\n".join(value)
        if isinstance(value, list)
        else str(value)
        for group in groups
        for field in fields(group)
        if (value := getattr(group, field.name)) is not None
    }
