"""A model with a recurrent state, as its clients meet it."""

import json
import re
import signal
from itertools import takewhile

import jsonschema
import pytest
from jinja2 import Template
from tokenizers import Tokenizer

from harness.cluster import Cluster
from tests.support.clients import headrace, sdk, user
from tests.support.models import HYBRID, edited_copy

# Like Qwen3.5's own, it opens the answer with <think>, and drops that from earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
SYSTEM = {"role": "system", "content": "The mill wheel turns while the water runs. " * 20}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = edited_copy(HYBRID, tmp_path_factory.mktemp("hybrid"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Cluster() as cluster:

        def start_worker():
            return cluster.worker(folder, "--device", "cpu", "--served-model-name", "hybrid")

        yield cluster.gateway("--model", "hybrid"), [start_worker()], start_worker


def chat(gateway, messages, **fields):
    fields = {"model": "hybrid", "max_tokens": 20, "temperature": 0} | fields
    return sdk(gateway).chat.completions.create(messages=messages, **fields)


def shared_tokens(first, second):
    tokenizer = Tokenizer.from_file(str(HYBRID / "tokenizer.json"))
    texts = (
        Template(TEMPLATE).render(messages=m, add_generation_prompt=True) for m in (first, second)
    )
    pairs = zip(*(tokenizer.encode(text).ids for text in texts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def assert_reuses(gateway, messages, earlier):
    cached = chat(gateway, messages).usage.prompt_tokens_details.cached_tokens
    assert 0.9 <= cached / shared_tokens(messages, earlier) <= 1


def test_the_next_turn_reuses_all_before_the_dropped_reasoning(pool):
    earlier = [user("Tell me of mills. " * 30)]
    chat(pool[0], earlier)
    for turn in range(3):
        answer = {"role": "assistant", "content": "Hm.</think>They turn. " * 4}
        messages = [*earlier, answer, user(f"And {turn}?")]
        assert_reuses(pool[0], messages, earlier)
        earlier = messages


def test_new_chats_reuse_a_system_prompt_from_the_third_on(pool):
    chats = [[SYSTEM, user(word)] for word in ("Who", "Is", "At", "Home")]
    for messages in chats[:2]:
        chat(pool[0], messages)
    for messages in chats[2:]:
        assert_reuses(pool[0], messages, chats[0])


def test_several_choices_with_logprobs(pool):
    reply = chat(pool[0], [user("Name a river. " * 5)], n=3, logprobs=True, top_logprobs=2)
    first, *others = (choice.logprobs.content for choice in reply.choices)
    assert first[0].logprob == first[0].top_logprobs[0].logprob
    for other in others:
        assert [entry.token for entry in other] == [entry.token for entry in first]
        assert [e.logprob for e in other] == pytest.approx([e.logprob for e in first], abs=1e-3)


def test_a_schema_is_enforced(pool):
    schema = {"enum": ["Oslo", "Bergen"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "port", "schema": schema}}
    plain = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = chat(pool[0], [user("Which port?")], response_format=wanted, extra_body=plain)
    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)


def test_a_greedy_stream_is_unchanged_by_a_sigkill(pool):
    gateway, workers, start_worker = pool
    victim, resumed = workers[-1], gateway.metric("headrace_resumed_jobs_total")

    def tokens(kill_after=None):
        found, extra = [], {"ignore_eos": True, "return_token_ids": True}
        for chunk in chat(gateway, [user("Go on.")], max_tokens=400, stream=True, extra_body=extra):
            found += getattr(chunk.choices[0], "token_ids", None) or []
            if kill_after and len(found) >= kill_after and victim is workers[-1]:
                victim.crash()
                workers.append(start_worker())
        return found

    expected = tokens()
    assert len(expected) == 400
    assert tokens(kill_after=21) == expected
    assert victim.returncode == -signal.SIGKILL
    assert gateway.metric("headrace_resumed_jobs_total") > resumed


def test_doctor_lists_the_layers_and_the_state():
    report = headrace("doctor", HYBRID, "--device", "cpu", "--quantize", "int4").stdout
    for line in (
        "layers +3 x gated delta net, 4 heads of 32 on 2 key heads",
        "layers +1 x attention, 4 heads of 64 on 2 KV heads",
        "linear_attn.in_proj_qkv +3 x unquantized, int4 at load",
        "linear_attn.in_proj_a +3 x unquantized:",
        r"Memory +fits.*0\.1 MB for each further sequence's state",
    ):
        assert re.search(line, report), report
