"""The families that our decoder runs, by `model_type`. Each is a function from its config."""

from collections.abc import Callable

from headrace_workers.checkpoint.config import Config
from headrace_workers.model.families.falcon import falcon
from headrace_workers.model.families.llama import llama
from headrace_workers.model.families.mistral import mistral
from headrace_workers.model.families.qwen2 import qwen2
from headrace_workers.model.families.qwen3 import qwen3
from headrace_workers.model.families.qwen3_5 import qwen3_5
from headrace_workers.model.families.starcoder2 import starcoder2
from headrace_workers.model.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "starcoder2": starcoder2,
    "falcon": falcon,
    "RefinedWeb": falcon,
    "RefinedWebModel": falcon,
}
