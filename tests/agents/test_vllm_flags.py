import os
import shlex

import pytest

from headrace import vllm
from headrace.process import CommandFailed
from tests.support.clients import headrace


def translated(line, **environment):
    return vllm.translate(shlex.split(line), environment)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "serve M --max-model-len 32K --max_num_seqs=4",
            "serve M --max-total-tokens=32768 --max-sequences=4",
        ),
        (
            "serve --model M --dtype half -q fp8",
            "serve --model-id=M --dtype=float16 --quantize=fp8",
        ),
        ("serve M --api-key a b --port 1", "serve M --api-key=a --api-key=b --port 1"),
        ("serve --served-model-name a M", "serve --served-model-name=a M"),
        ("serve M -pp 1 -q awq_marlin --max-model-len -1 --seed 0 --enforce-eager", "serve M"),
        ("""serve M --allowed-origins '["http://a", "*"]'""", "serve M --cors-origins=http://a,*"),
        (
            "serve --model=M --served-model-name a b",
            "serve --model-id=M --served-model-name=a --served-model-name=b",
        ),
        ("serve M -O3 -ep -cc.mode 3 --cudagraph-capture-sizes 1 2 -q mxfp4", "serve M"),
        ("serve M --structured-outputs-config.backend=xgrammar --max-logprobs 5", "serve M"),
        (
            "serve M --override-generation-config.top_k 5 --override-generation-config.min_p=0",
            """serve M '--override-generation-config={"top_k": 5, "min_p": 0}'""",
        ),
        ("serve ./a_b.c --chat-template -q.jinja", "serve ./a_b.c --chat-template -q.jinja"),
        (
            """serve M --enable-lora --lora-modules a=b '{"name": "c", "path": "d"}'""",
            "serve M --lora=a=b --lora=c=d",
        ),
        ("serve M --enable-lora --max-cpu-loras 9", "serve M --max-loras=2"),
        ("worker -- --seed", "worker -- --seed"),
        ("gateway --model M", "gateway --model M"),
    ],
)
def test_a_command_line_is_translated(theirs, ours):
    assert translated(theirs).arguments == shlex.split(ours)


def test_all_that_is_refused_is_named_with_what_to_use():
    translation = translated("serve M -pp 2 --hf-overrides a b --hf-token secret -sc.method mtp")
    assert (translation.arguments, translation.needless) == (
        ["serve", "M"],
        ["--speculative-config"],
    )
    with pytest.raises(
        CommandFailed, match=r"(?s)size 2.*--tensor-parallel-size.*config of a copy.*HF_TOKEN"
    ) as refusal:
        translation.report()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(("flags", "key"), [("", "theirs"), ("--api-key ours", None)])
def test_a_server_that_had_a_key_keeps_it(flags, key):
    environment = {"VLLM_API_KEY": "theirs"}
    vllm.translate(shlex.split(f"serve M {flags}"), environment)
    assert environment.get("HEADRACE_API_KEY") == key


def test_the_command_itself():
    assert headrace("--version").stdout.startswith("headrace 0.")
    shown = headrace("serve", "-h", env=os.environ | {"COLUMNS": "80"}).stdout
    assert "--max-total-tokens" in shown
    assert "--default-chat-template-kwargs" in shown
    refused = headrace("serve", "M", "--cpu-offload-gb", "8")
    assert (refused.returncode, "to make the model fit" in refused.stdout) == (1, True)
