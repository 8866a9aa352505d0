"""From flags to a running gateway or worker. Each imports only what its own role needs."""

import json
import os
import sys
from typing import TYPE_CHECKING

from headrace.options import GatewayFlags, ModelFlags, WorkerFlags
from headrace.process import (
    CommandFailed,
    on_hangup,
    on_stop,
    raise_open_file_limit,
    report_started,
)
from headrace_gateway.settings import GatewaySettings
from headrace_queue.preflight import GATEWAY_COMMANDS, check
from headrace_workers.engine.interface import EngineOptions

if TYPE_CHECKING:
    from headrace_workers.startup.services import WorkerSettings
    from headrace_workers.worker import Worker

WORKER_ID_VARIABLE = "HEADRACE_SUPERVISED_WORKER"


def gateway_settings(flags: GatewayFlags, redis_url: str, models: list[str]) -> GatewaySettings:
    return GatewaySettings(
        redis_url,
        host=flags.host,
        port=flags.port,
        api_keys=tuple(flags.api_key or ()),
        keys_file=flags.keys_file,
        admin_key=flags.admin_key,
        models=tuple(models),
        cors_origins=tuple(flags.cors_origins.replace(",", " ").split()),
        media_domains=tuple(flags.allowed_media_domains or ()),
        queue_timeout_s=flags.queue_timeout,
        max_queued=flags.max_queued,
        drain_timeout_s=flags.drain_timeout,
        keep_alive_timeout_s=flags.keep_alive_timeout,
        affinity=flags.affinity,
        share_prefix_cache=flags.share_prefix_cache,
        storage_cap_bytes=flags.storage_cap_mb << 20,
        retention_s=flags.retention_days * 86_400,
    )


def adapters_of(flags: ModelFlags) -> list[tuple[str, str]]:
    """Each one's name, and its folder or hub id."""
    adapters = []
    for given in flags.lora or ():
        name, _, path = given.partition("=")
        if not (name and path):
            raise CommandFailed(f"--lora is {given!r}. Give NAME=PATH, with a folder or a hub id.")
        adapters.append((name, path))
    return adapters


def engine_options(flags: ModelFlags) -> EngineOptions:
    if (
        flags.max_input_tokens
        and flags.max_total_tokens
        and flags.max_input_tokens > flags.max_total_tokens
    ):
        raise CommandFailed(
            f"--max-input-tokens {flags.max_input_tokens} is more than --max-total-tokens "
            f"{flags.max_total_tokens}, which includes it. Lower the first or raise the second."
        )
    return EngineOptions(
        device=flags.device,
        dtype=flags.dtype,
        quantize=flags.quantize,
        weight_only=flags.weight_only,
        fp8_activations=flags.fp8_activations,
        speculate=flags.speculate == "auto",
        max_total_tokens=flags.max_total_tokens,
        max_sequences=flags.max_sequences,
        step_tokens=flags.max_batch_prefill_tokens,
        cache_tokens=flags.cache_tokens,
        fp8_cache=flags.kv_cache_dtype == "fp8",
        gpu_memory_share=flags.gpu_memory_utilization,
        adapters=dict(adapters_of(flags)),
        max_adapters=flags.max_loras,
        max_adapter_rank=flags.max_lora_rank,
        language_model_only=flags.language_model_only,
        processor_settings=flags.mm_processor_kwargs,
    )


def run_gateway(settings: GatewaySettings) -> None:
    check(settings.redis_url, GATEWAY_COMMANDS)
    from headrace_gateway.server import GatewayServer

    raise_open_file_limit()
    server = GatewayServer(settings)
    on_stop(server.drain)
    on_hangup(server.reread_keys)
    report_started()
    server.run()


def worker_settings(model: str, redis_url: str, flags: WorkerFlags) -> "WorkerSettings":
    from headrace_workers.startup.services import WorkerSettings

    name, *aliases = flags.served_model_name or [model]
    return WorkerSettings(
        model,
        redis_url,
        served_name=name,
        aliases=tuple(aliases),
        revision=flags.revision,
        chat_template=flags.chat_template,
        max_input_tokens=flags.max_input_tokens,
        follow_generation_config=flags.generation_config == "auto",
        sampling_overrides=json.loads(flags.override_generation_config),
        template_values=json.loads(flags.default_chat_template_kwargs),
        step_timeout_s=flags.step_timeout,
        finish_timeout_s=flags.finish_timeout,
        cordon_timeout_s=flags.cordon_timeout,
        worker_id=os.environ.get(WORKER_ID_VARIABLE),
        engine=engine_options(flags),
    )


def supervise_worker(worker: "Worker") -> None:
    sys.setswitchinterval(0.0005)  # the default would keep the engine waiting 5 ms for the GIL
    on_stop(worker.drain)
    worker.on_ready = report_started
    worker.run()
