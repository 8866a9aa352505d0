"""The models that a command names, on its line or in a models file, each with its own flags."""

import json
import tomllib
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from headrace.devices import size_given
from headrace.options import DemandFlags, WorkerFlags, with_flag_groups
from headrace.process import CommandFailed
from headrace.roles import adapters_of, engine_options

_SETTINGS = {"model": None} | {field.name: field.default for field in fields(WorkerFlags)}
_REPEATABLE = ("served_model_name", "lora")


@dataclass(frozen=True)
class Entry:
    model: str  # a hub id, a folder or a GGUF file
    flags: WorkerFlags

    @property
    def names(self) -> list[str]:
        """Its name in the pool, and then its aliases."""
        return self.flags.served_model_name or [self.model]

    @property
    def adapter_names(self) -> list[str]:
        return [name for name, _ in adapters_of(self.flags)]


def is_on_demand(models: list[str], demand: DemandFlags) -> bool:
    return len(models) > 1 or bool(demand.models_file or demand.idle_unload)


def read_catalog(models: list[str], flags: WorkerFlags, demand: DemandFlags) -> list[Entry]:
    if flags.served_model_name and (len(models) > 1 or demand.models_file):
        raise CommandFailed(
            "--served-model-name names one model, but several are offered. To name each, list "
            "them in a --models-file."
        )
    if flags.lora and (len(models) > 1 or demand.models_file):
        raise CommandFailed(
            "--lora is for one model, but several are offered. List them in a --models-file, and "
            'give the adapter\'s base lora = ["NAME=PATH"].'
        )
    engine_options(flags)
    entries = [Entry(model, flags) for model in models]
    if demand.models_file:
        entries += _read_file(demand.models_file, flags)
    if not entries:
        raise CommandFailed(
            "No model was given. Name a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    names = [name for entry in entries for name in dict.fromkeys(entry.names)]
    names += [name for entry in entries for name in entry.adapter_names]
    for name in names:
        if names.count(name) > 1:
            raise CommandFailed(f"Two models have the name {name}. Give each its own.")
    for entry in entries if is_on_demand(models, demand) else ():
        if entry.flags.sharded == "true" or size_given(entry.flags) not in (None, 1):
            raise CommandFailed(
                f"{entry.names[0]} is to be split across ranks, but a model on demand runs on one "
                "device. Run it in a `headrace worker` of its own, on the same Redis."
            )
    return entries


def _read_file(path: Path, defaults: WorkerFlags) -> list[Entry]:
    advice = 'Write TOML, with a ["name"] for each model and model = "..." on the next line.'
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise CommandFailed(f"The models file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandFailed(f"The models file {path} is not UTF-8. Save it as that.") from error
    except tomllib.TOMLDecodeError as error:
        raise CommandFailed(f"The models file {path} is not valid: {error}. {advice}") from error
    if not tables:
        raise CommandFailed(f"The models file {path} holds no models. {advice}")

    entries = []
    for name, table in tables.items():
        if not name or not isinstance(table, dict):
            raise CommandFailed(f"The models file {path} has {name!r}, which is no model. {advice}")
        try:
            entries.append(_entry(name, table, defaults))
        except CommandFailed as error:
            raise CommandFailed(f"In [{name}] of the models file {path}: {error}") from error
    return entries


def _entry(name: str, table: dict[str, Any], defaults: WorkerFlags) -> Entry:
    settings = {}
    for key, value in table.items():
        setting = key.replace("-", "_")
        if setting not in _SETTINGS:
            raise _unknown(name, key, value)
        if setting in settings:
            raise CommandFailed(f"{key} is set twice. Keep one.")
        settings[setting] = value
    model = settings.pop("model", name)
    if not model or not isinstance(model, str):
        raise CommandFailed(f"model is {model!r}. Give a hub id or a folder, in quotes.")

    given = _parse([word for pair in settings.items() for word in _as_arguments(*pair)])
    flags = replace(defaults, **{setting: getattr(given, setting) for setting in settings})
    flags = replace(flags, served_model_name=[name, *(flags.served_model_name or ())])
    engine_options(flags)
    return Entry(model, flags)


def _unknown(name: str, key: str, value: object) -> CommandFailed:
    if isinstance(value, dict):
        return CommandFailed(
            f'It holds a table. If {name}.{key} is one name, write ["{name}.{key}"].'
        )
    close = get_close_matches(key.replace("-", "_"), _SETTINGS, n=1)
    hint = f"Is it {close[0]}?" if close else "The settings are the flags of `headrace worker`."
    return CommandFailed(f"There is no setting {key}. {hint}")


def _as_arguments(setting: str, value: object) -> list[str]:
    flag = setting.replace("_", "-")
    if isinstance(value, bool) and isinstance(_SETTINGS[setting], bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    values = value if setting in _REPEATABLE and isinstance(value, list) else [value]
    return [f"--{flag}={v if isinstance(v, str) else json.dumps(v, default=str)}" for v in values]


def _parse(arguments: list[str]) -> WorkerFlags:
    """With the command line's own parser, so that a setting is checked as its flag is."""
    parsed: list[WorkerFlags] = []
    parser = typer.Typer()

    @parser.command()
    @with_flag_groups
    def keep(*, flags: WorkerFlags) -> None:
        parsed.append(flags)

    try:
        parser(arguments, standalone_mode=False)
    except typer.TyperException as error:
        raise CommandFailed(error.format_message()) from error
    return parsed[0]
