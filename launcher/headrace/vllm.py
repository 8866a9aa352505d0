"""A command line written for `vllm serve`, as one for Headrace. docs/from-vllm.md has the table."""

import json
import logging
import re
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field

from headrace.process import CommandFailed

log = logging.getLogger(__name__)

_SHORT = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
}
_RENAMED = {
    "--model": "--model-id",
    "--max-model-len": "--max-total-tokens",
    "--max-num-seqs": "--max-sequences",
    "--max-num-batched-tokens": "--max-batch-prefill-tokens",
    "--quantization": "--quantize",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--allowed-origins": "--cors-origins",
    "--lora-modules": "--lora",
}
_VALUES = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8"},
    "--generation-config": {"vllm": "openai"},
    "--quantization": {"bitsandbytes": "nf4"},
}
_COUNTS = ("--max-model-len", "--max-num-batched-tokens")  # which may be written as 32k or 32K
_SEVERAL_VALUES = ("--served-model-name", "--api-key", "--lora-modules", "--allowed-media-domains")
_OBJECTS = (
    "--default-chat-template-kwargs",
    "--override-generation-config",
    "--mm-processor-kwargs",
)

# Flags that are needless whatever their value. The first lot take none.
_NEEDLESS_SWITCHES = (
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--no-enable-chunked-prefill"),
    *("--enable-auto-tool-choice", "--enable-reasoning", "--enable-prompt-tokens-details"),
    *("--trust-remote-code", "--enforce-eager", "--no-enforce-eager", "--async-scheduling"),
    *("--disable-log-requests", "--enable-log-requests", "--no-enable-log-requests"),
    *("--disable-log-stats", "--disable-uvicorn-access-log", "--enable-request-id-headers"),
    *("--disable-custom-all-reduce", "--enable-expert-parallel"),
    *("--disable-frontend-multiprocessing", "--use-v2-block-manager", "--disable-fastapi-docs"),
    *("--exclude-tools-when-tool-choice-none", "--enable-server-load-tracking"),
    *("--enable-log-outputs", "--log-error-stack", "--use-tqdm-on-load", "--skip-mm-profiling"),
    *("--enable-flashinfer-autotune", "--disable-hybrid-kv-cache-manager"),
    *("--disable-cascade-attn", "--disable-mm-preprocessor-cache"),
    *("--enable-lora", "--fully-sharded-loras"),
)
_NEEDLESS_OPTIONS = (
    *("--tool-call-parser", "--reasoning-parser", "--chat-template-content-format"),
    *("--guided-decoding-backend", "--attention-backend", "--distributed-executor-backend"),
    *("--swap-space", "--block-size", "--seed", "--num-scheduler-steps", "--mamba-cache-mode"),
    *("--compilation-config", "--max-seq-len-to-capture", "--max-cudagraph-capture-size"),
    *("--limit-mm-per-prompt", "--mm-encoder-tp-mode", "--mm-processor-cache-type"),
    *("--uvicorn-log-level", "--max-log-len", "--api-server-count", "--task", "--runner"),
    *("--disable-access-log-for-endpoints", "--log-config-file", "--log-level"),
    *("--tool-parser-plugin", "--reasoning-parser-plugin", "--reasoning-config", "--convert"),
    *("--structured-outputs-config", "--attention-config", "--moe-backend", "--linear-backend"),
    *("--optimization-level", "--performance-mode", "--cudagraph-capture-sizes"),
    *("--max-num-partial-prefills", "--long-prefill-token-threshold", "--stream-interval"),
    *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--gdn-prefill-backend"),
    *("--mm-processor-cache-gb", "--allowed-local-media-path"),
    *("--safetensors-load-strategy", "--model-loader-extra-config", "--prefix-caching-hash-algo"),
    *("--max-cpu-loras", "--lora-dtype", "--lora-extra-vocab-size"),
    *("--speculative-config", "--speculative-model", "--num-speculative-tokens"),
)

_SPLITS_A_MODEL = ("--pipeline-parallel-size", "--decode-context-parallel-size")
_PREPARED = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"),
    *("compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp4", "mxfp4", "gguf", "None"),
)
# For each flag, the values that change nothing here.
_NEEDLESS_VALUES = {
    "--quantization": _PREPARED,
    **dict.fromkeys((*_SPLITS_A_MODEL, "--nnodes", "--data-parallel-size"), ("1",)),
    **dict.fromkeys(("--dtype", "--device"), ("auto",)),
    **dict.fromkeys(("--tokenizer-mode", "--config-format"), ("auto", "hf")),
    "--max-model-len": ("auto", "-1"),
    "--load-format": ("auto", "safetensors", "pt", "hf", "bitsandbytes", "gguf"),
    "--cpu-offload-gb": ("0",),
    "--scheduling-policy": ("fcfs",),
    "--model-impl": ("auto", "vllm"),
    "--logprobs-mode": ("raw_logprobs",),
    "--max-logprobs": tuple(map(str, range(21))),
}
_ADVICE = {
    **dict.fromkeys(_SPLITS_A_MODEL, "Use --tensor-parallel-size to split a model over GPUs."),
    "--nnodes": "Start `headrace worker` under torchrun, as docs/several-gpus.md shows.",
    **dict.fromkeys(
        ("--data-parallel-size", "--device-ids"),
        "Leave it out: serve runs as many copies as the GPUs in CUDA_VISIBLE_DEVICES hold.",
    ),
    **dict.fromkeys(
        ("--tokenizer-mode", "--config-format", "--load-format"),
        "Leave it out, and use a copy of the model in Hugging Face's layout.",
    ),
    **dict.fromkeys(
        (
            "--hf-overrides",
            "--rope-scaling",
            "--rope-theta",
            "--override-pooler-config",
            "--pooler-config",
        ),
        "Make the change in the config of a copy of the model, and serve that folder.",
    ),
    **dict.fromkeys(
        (
            *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--ssl-cert-reqs"),
            *("--ssl-ciphers", "--root-path", "--uds", "--middleware"),
        ),
        "Put a reverse proxy before the gateway for that.",
    ),
    **dict.fromkeys(
        ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"), "Use --cache-tokens."
    ),
    "--cpu-offload-gb": "Use --quantize int4 to make the model fit.",
    "--no-enable-prefix-caching": "To keep a request out of the cache, give it its own cache_salt.",
    "--scheduling-policy": "Use service_tier in requests, or weights in --keys-file.",
    "--tokenizer": "Put the tokenizer's files in the model's folder.",
    "--download-dir": "Set HF_HUB_CACHE.",
    "--hf-token": "Set HF_TOKEN.",
    "--model-impl": "Leave it out: only the families in docs/models.md can be served.",
    "--logprobs-mode": "Leave it out: log-probabilities are always the model's own.",
    "--enable-force-include-usage": "Send stream_options.include_usage in each request.",
    "--enable-sleep-mode": "Stop a worker to free its GPU. Its jobs move to the others.",
    "--tokenizer-revision": "Use --revision, which applies to the tokenizer too.",
    "--shutdown-timeout": "Use --drain-timeout.",
    "--max-logprobs": "Leave it out: the limit is 20.",
    "--config": "Give its settings as flags, or as HEADRACE_ variables.",
}
_TAKE_A_VALUE = {*_RENAMED, *_VALUES, *_NEEDLESS_OPTIONS, *_NEEDLESS_VALUES}
_TAKE_KEYS = {*_OBJECTS, *_NEEDLESS_OPTIONS, *_ADVICE}
# Their words are passed over, so that a refusal is heard, and not a complaint about its value.
_UNREAD_VALUES = {*(_ADVICE.keys() - _TAKE_A_VALUE), "--cudagraph-capture-sizes"}


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    uses_their_key: bool = False

    def report(self) -> None:
        """To be called once there is a log."""
        if self.refusals:
            raise CommandFailed("\n".join(self.refusals))
        if self.needless:
            log.info("These flags of vLLM have no effect here: %s.", ", ".join(self.needless))
        if self.uses_their_key:
            log.info("Clients must send the key in VLLM_API_KEY.")


def translate(arguments: Sequence[str], environment: MutableMapping[str, str]) -> Translation:
    """Headrace's own flags pass unchanged."""
    if not arguments or arguments[0] not in ("serve", "worker"):
        return Translation(list(arguments))
    result = Translation([arguments[0]])
    end = arguments.index("--") if "--" in arguments else len(arguments)
    objects: dict[str, dict[str, object]] = {}
    for flag, key, value in _flags(arguments[1:end]):
        spelled = flag if value is None else f"{flag} {value}"
        if flag in (*_NEEDLESS_SWITCHES, *_NEEDLESS_OPTIONS):
            result.needless.append(flag)
        elif flag in _OBJECTS and key and value is not None:
            objects.setdefault(flag, {})[key] = _json_or_text(value)
        elif value in _NEEDLESS_VALUES.get(flag, ()):
            result.needless.append(spelled)
        elif flag in _ADVICE:
            shown = spelled if flag in _NEEDLESS_VALUES else flag  # another's may be a secret
            result.refusals.append(f"Headrace does not have vLLM's {shown}. {_ADVICE[flag]}")
        else:
            ours = _RENAMED.get(flag, flag)
            result.arguments.append(ours if value is None else f"{ours}={_value(flag, value)}")
    result.arguments += (f"{flag}={json.dumps(fields)}" for flag, fields in objects.items())
    flags = {argument.partition("=")[0] for argument in result.arguments}
    if "--enable-lora" in result.needless and not flags & {"--lora", "--max-loras"}:
        result.needless.remove("--enable-lora")  # it asks for room, for adapters to come
        result.arguments.append("--max-loras=2")
    result.arguments += arguments[end:]

    # A server that had a key must not become open by being moved.
    if arguments[0] == "serve" and environment.get("VLLM_API_KEY"):
        keys = environment.get("HEADRACE_API_KEY") or environment.get("HEADRACE_KEYS_FILE")
        if not (keys or flags & {"--api-key", "--keys-file"}):
            environment["HEADRACE_API_KEY"] = environment["VLLM_API_KEY"]
            result.uses_their_key = True
    return result


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each flag, the key in `--flag.key`, and the value, where that is needed here.

    Any other word comes by itself.
    """
    rest = deque(re.sub(r"^-O(?=\d$)", "-O=", word) for word in arguments)
    # If the model comes last, as Headrace allows, it must not be taken for one more name.
    names_model = any(word.partition("=")[0] in ("--model", "--models-file") for word in rest)
    model_is_placed = names_model or _word_is_next(rest)
    while rest:
        word = rest.popleft()
        name, equals, value = word.partition("=")
        stem, _, key = name.partition(".")
        flag = _SHORT.get(stem) or stem.replace("_", "-")
        if not re.match(r"--\w", flag) or (key and flag not in _TAKE_KEYS):
            yield word, "", None
            continue
        if equals:
            yield flag, key, value
        elif rest and (flag in (*_TAKE_A_VALUE, *_SEVERAL_VALUES) or (key and flag in _OBJECTS)):
            yield flag, key, rest.popleft()
        else:
            yield flag, key, None
        while flag in _SEVERAL_VALUES and model_is_placed and _word_is_next(rest):
            yield flag, key, rest.popleft()
        while flag in _UNREAD_VALUES and _word_is_next(rest):
            rest.popleft()


def _json_or_text(given: str) -> object:
    try:
        return json.loads(given)
    except ValueError:
        return given


def _word_is_next(rest: deque[str]) -> bool:
    return bool(rest) and not rest[0].startswith("-")


def _value(flag: str, given: str) -> str:
    count = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", given)
    if flag in _COUNTS and count:
        unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[count[2]]
        return str(round(float(count[1]) * unit))
    if flag == "--allowed-origins":  # a JSON list
        return ",".join(re.findall(r'"([^"]*)"', given)) or given
    module = _json_or_text(given) if flag == "--lora-modules" else None
    if isinstance(module, dict):
        return f"{module.get('name', '')}={module.get('path', '')}"
    return _VALUES.get(flag, {}).get(given, given)
