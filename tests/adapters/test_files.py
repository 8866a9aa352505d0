"""Reading peft's files, and refusing by name what would be served wrongly."""

import os
import re
import threading
from http.server import ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file

from headrace_workers.checkpoint.adapter import open_adapter
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError
from headrace_workers.startup import loading
from headrace_workers.startup.phases import Phases
from tests.adapters.support import GPTQ, QV, WEIGHTS, edited_adapter, engine_with, write_adapter
from tests.stack.test_download import Hub
from tests.support.clients import headrace
from tests.support.models import CHECKPOINTS, MIXTURE

Q = "model.layers.0.self_attn.q_proj"
A, B = (f"base_model.model.{Q}.lora_{which}.weight" for which in "AB")


def plan(base, *adapters, **options):
    sources = {str(adapter): str(adapter) for adapter in adapters}
    chosen = EngineOptions("cpu", adapters=sources, **options)
    return loading._plan(FolderCheckpoint(base), chosen, Phases())


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"lora_alpha": 4}, 0.5),
        ({"lora_alpha": "4.0", "r": 8.0}, 0.5),
        ({"lora_alpha": 4, "use_rslora": True}, 4 / 8**0.5),
        ({"alpha_pattern": {"proj": 1, r"layers\.0\..*q_proj": 24, "q_proj": 2}}, 3),
        ({"lora_alpha": 4, "r": 64, "rank_pattern": {"[qv]_proj": 8}}, 0.5),
    ],
)
def test_each_module_has_its_own_scale(settings, scale, tmp_path):
    tensors = open_adapter(str(edited_adapter(tmp_path, **settings))).tensors.tensors
    expected = load_file(QV / WEIGHTS)[B] * scale
    torch.testing.assert_close(tensors[f"{Q}.lora_B.weight"].read(), expected)


def test_an_older_adapter_is_a_pickle(tmp_path):
    (edited_adapter(tmp_path) / WEIGHTS).unlink()
    torch.save(load_file(QV / WEIGHTS), tmp_path / "adapter_model.bin")
    assert open_adapter(str(tmp_path)).rank == 8


def test_one_on_the_hub_is_fetched_without_its_other_files(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {path.name: path.read_bytes() for path in QV.iterdir()}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        result = headrace("doctor", GPTQ, "--lora", "qv=some/adapter", env=os.environ | own)
        hub.shutdown()
    assert (result.returncode, "adapters)" in result.stdout) == (0, True), result.stdout
    fetched = {path.name for path in tmp_path.glob("*/snapshots/*/*")}
    assert fetched == {"adapter_config.json", WEIGHTS}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("use_dora", True, "DoRA"),
        ("modules_to_save", ["embed_tokens"], "embeddings"),
        ("trainable_token_indices", [5], "embeddings"),
        ("target_parameters", ["mlp.experts.down_proj"], "experts"),
        ("bias", "lora_only", "biases"),
        ("lora_bias", True, "bias"),
        ("layer_replication", [[0, 2], [1, 2]], "repeated layers"),
        ("alora_invocation_tokens", [5], "activated LoRA"),
        ("use_something_newer", True, "a variant"),
        ("init_lora_weights", "pissa_niter_4", "changes to its base"),
        ("peft_type", "IA3", "another method"),
    ],
)
def test_a_setting_that_is_not_supported_is_named(key, value, words, tmp_path):
    with pytest.raises(StartupError, match=f'{words}.*"{key}" is'):
        open_adapter(str(edited_adapter(tmp_path, **{key: value})))


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda w: w.update({"model.embed_tokens.weight": torch.ones(2)}), {}, "embed_tokens"),
        (lambda w: w.update({"embed.lora_embedding_A": torch.ones(2)}), {}, "lora_embedding_A"),
        (lambda w: w.pop(B), {}, f"{Q} has no lora_B"),
        (lambda w: w.update({B: w[B].T.contiguous()}), {}, "have the shapes"),
        (lambda w: w.update({A: w[A].to(torch.int8)}), {}, "torch.int8"),
        (lambda w: w.clear(), {}, "holds no tensors"),
        (None, {"r": 16}, "has rank 16, but its tensors have rank 8"),
        (None, {"alpha_pattern": {"(q": 1}}, "is no pattern"),
        (None, {"lora_alpha": "much"}, '"lora_alpha" is "much"'),
    ],
)
def test_files_that_are_not_plain_lora_are_refused(change, settings, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        open_adapter(str(edited_adapter(tmp_path, change, **settings)))


def test_what_is_no_adapter_is_refused(tmp_path):
    (edited_adapter(tmp_path) / WEIGHTS).write_bytes((QV / WEIGHTS).read_bytes()[:-9])
    cases = {
        tmp_path: "truncated",
        tmp_path / "absent": "There is no folder",
        QV / WEIGHTS: "is a file",
        GPTQ: f"has no {WEIGHTS}",
    }
    for source, words in cases.items():
        with pytest.raises(StartupError, match=words):
            open_adapter(str(source))


def test_an_adapter_for_another_base_is_refused_before_any_weight_is_read():
    with pytest.raises(StartupError, match=f"(?s)another model.*{Q} has .*trained on gptq-4bit"):
        plan(CHECKPOINTS / "qwen3-qknorm", QV)


@pytest.mark.parametrize(
    "module",
    ["lm_head", "model.layers.0.mlp.experts.0.up_proj", "model.layers.99.self_attn.q_proj"],
)
def test_a_module_that_cannot_take_an_adapter_is_named(module, tmp_path):
    write_adapter(tmp_path / "adapter", {module: (8, 8)})
    with pytest.raises(StartupError, match=f"cannot take an adapter:\n  {re.escape(module)}\n"):
        plan(MIXTURE, tmp_path / "adapter")


def test_one_for_a_multimodal_model_fits_its_text_alone(tmp_path):
    def rename(weights):
        for name in list(weights):
            weights[name.replace(".layers.", ".language_model.layers.")] = weights.pop(name)

    _, plain, renamed = engine_with(GPTQ, QV, edited_adapter(tmp_path, rename))
    assert plain.digest == renamed.digest


def test_weights_that_overflow_the_dtype_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"not finite in torch\.float16"):
        engine_with(GPTQ, edited_adapter(tmp_path, lora_alpha=1e9), dtype="float16")


def test_the_plan_counts_the_slots_and_only_if_there_are_any():
    plain, roomy = plan(GPTQ), plan(GPTQ, max_adapters=3, max_adapter_rank=20)
    assert (plain.adapter_room, plain.memory.adapter_bytes) == (None, 0)
    sizes = [
        (outputs + projection.inputs) * 32 * 3 * 4
        for projection in roomy.survey.adaptable
        for outputs in projection.layers.values()
    ]
    assert (len(sizes), roomy.memory.adapter_bytes) == (2 * 7, sum(sizes))
    assert "adapters" in str(roomy.memory)


def test_the_slots_suit_the_adapters_that_are_given(tmp_path):
    write_adapter(tmp_path / "wide", {Q: load_file(QV / WEIGHTS)[B].shape[:1] * 2}, rank=17)
    rooms = [
        plan(GPTQ, QV).adapter_room,
        plan(GPTQ, QV, tmp_path / "wide", max_adapters=1).adapter_room,
    ]
    assert [(room.slots, room.rank) for room in rooms] == [(3, 16), (2, 32)]
    with pytest.raises(StartupError, match="--max-lora-rank 17"):
        plan(GPTQ, tmp_path / "wide", max_adapter_rank=16)
