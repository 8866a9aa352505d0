"""From a worker's settings to a service that is ready for jobs."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace_queue.worker_link import WorkerLink
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.generation import GenerationService
from headrace_workers.ranks.member import Member
from headrace_workers.service import Service
from headrace_workers.startup.phases import Phases
from headrace_workers.text.codec import Codec
from headrace_workers.text.defaults import Defaults, choose_sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerSettings:
    model: str
    redis_url: str
    served_name: str
    aliases: tuple[str, ...] = ()
    revision: str | None = None
    chat_template: Path | None = None
    max_input_tokens: int | None = None
    follow_generation_config: bool = False
    sampling_overrides: dict[str, Any] = field(default_factory=dict)
    template_values: dict[str, Any] = field(default_factory=dict)
    step_timeout_s: float = 120
    finish_timeout_s: float = 0
    cordon_timeout_s: float = 25
    worker_id: str | None = None  # from a supervisor, which must know its worker in the pool
    engine: EngineOptions = field(default_factory=EngineOptions)


def start_service(
    settings: WorkerSettings, phases: Phases, link: WorkerLink, member: Member | None = None
) -> Service:
    with phases("config"):
        checkpoint = open_checkpoint(settings.model, settings.revision)
        checkpoint.config  # noqa: B018 - refuses a config that cannot be read
        if isinstance(checkpoint, FolderCheckpoint):
            checkpoint.weight_names()

    if isinstance(checkpoint, FolderCheckpoint) and checkpoint.makes_embeddings:
        if member:
            raise StartupError(
                f"{settings.model} generates no text, and only models that do can be split across "
                "ranks. Run it as a worker of one."
            )
        if settings.engine.adapters:
            raise StartupError(
                f"{settings.model} generates no text, and only models that do can take --lora. "
                "Merge the adapter into the model, and serve that."
            )
        with phases("import torch"):
            import_torch()
            from headrace_workers.embedding.encoder import Encoder
            from headrace_workers.embedding.reranker import Reranker
            from headrace_workers.embedding.service import EmbeddingService
        if checkpoint.needs_download:
            with phases("download"):
                checkpoint.fetch_weights()
        with phases("weights"):
            kind = Reranker if checkpoint.reranks else Encoder
            model = kind(checkpoint, settings.engine)
            return EmbeddingService(model, link, settings.engine.step_tokens)

    with phases("tokenizer"):
        sampling = choose_sampling(
            checkpoint.generation_config,
            settings.follow_generation_config,
            settings.sampling_overrides,
        )
        defaults = Defaults(sampling, settings.template_values)
        codec = Codec(checkpoint, settings.chat_template, settings.max_input_tokens, defaults)
        if not codec.templates:
            log.warning("The model has no chat template, so chat needs --chat-template FILE.")
        else:
            profile = codec.profiles.get("tool_use") or codec.profiles["default"]
            log.info("Tool calls are read in the format of %s.", profile.format.name)
        with suppress(ValueError):  # a request that needs a grammar will be told why not
            codec.grammars.tokenizer()
        codec.isolate()
    with phases("import torch"):
        import_torch()
        from headrace_workers.ranks.group import join
        from headrace_workers.startup.loading import load_engine
    ranks = None
    if member:
        with phases("rendezvous"):
            ranks = join(member, settings.engine.device)
    return GenerationService(load_engine(checkpoint, settings.engine, phases, ranks), codec, link)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector from walking torch and the model again and again.

    That would add seconds to start-up, and afterwards each full collection would stall all streams.
    """
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.collect(1)
        gc.freeze()
        gc.set_threshold(*usual)


def import_torch() -> None:
    # torch would build some kernels of its own at their first use, which takes a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    try:
        importlib.import_module("torch")
    except Exception as error:  # a broken install raises ImportError, OSError and more
        advice = "Reinstall it: pip install --force-reinstall torch"
        if sys.platform == "win32":
            advice = (
                f"torch needs the Visual C++ Redistributable (x64). If that is installed: {advice}"
            )
        raise StartupError(
            f"torch cannot be imported ({type(error).__name__}: {error}). {advice}"
        ) from error
