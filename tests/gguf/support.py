"""GGUF files for tests, and edited copies of them."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.startup.loading import load_engine
from tests.support.models import run

# Tiny random models that llama.cpp converted without loss. logprobs.json has what transformers
# gives the originals for PROMPT.
MODELS = Path(__file__).with_name("models")
SMALL = MODELS / "gpt-oss.gguf"
PROMPT = [(37 * i + 11) % 250 for i in range(70)]


def edited(source, target, settings=None, tensors=None, **splitting):
    """`tensors` may change a dict of each tensor's array and type. A setting of None is removed."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **splitting)
    settings = settings or {}
    for key, field in reader.fields.items():
        if key not in settings and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in settings.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    found = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if tensors:
        tensors(found)
    for name, (data, kind) in found.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantizing(*kinds):
    """For `edited`: matrices take these types in turn, but gate and up projections share one."""

    def change(tensors):
        roles = {}
        for name, (data, kind) in tensors.items():
            if kind == Type.BF16:
                role = name.replace("ffn_gate_", "ffn_up_")
                new = roles.setdefault(role, kinds[len(roles) % len(kinds)])
                tensors[name] = gguf.quantize(gguf.dequantize(data, kind), new), new

    return change


def expanding(tensors):
    """For `edited`: all in float32, as the gguf package reads them."""
    tensors.update({name: (gguf.dequantize(*own), Type.F32) for name, own in tensors.items()})


def loaded(model, device="cpu", **options):
    options = EngineOptions(device, cache_tokens=1024, max_sequences=4, **options)
    return load_engine(open_checkpoint(str(model)), options)


def logprobs(model, device="cpu"):
    engine = loaded(model, device, dtype="float16" if device == "cuda" else None).engine
    ((output,),) = run(engine, Request("scored", PROMPT, 0, logprobs=0, score_prompt=True))
    return [own.chosen for own in output.prompt_logprobs]
