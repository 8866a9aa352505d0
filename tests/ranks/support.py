"""Finding a worker's ranks, and asking it for tokens."""

import psutil
import torch
from safetensors.torch import load_file

NAMED = ("--served-model-name", "cheap")
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda:0", "float16") if ON_GPU else ("cpu", "float32")
TOLERANCE = 0.2 if ON_GPU else 1e-3


def ranks_under(process):
    """The processes that run `headrace worker`, parents first."""
    top = psutil.Process(process.pid)
    ranks = []
    for each in (top, *top.children(recursive=True)):
        try:
            if "worker" in each.cmdline():
                ranks.append(each)
        except psutil.NoSuchProcess:
            continue
    return ranks


def reference(folder):
    """A prompt, transformers' greedy answer to it, and the log-probabilities of that."""
    expected = load_file(folder / "expected.safetensors")
    greedy = expected["greedy_ids"].long()
    logprobs = expected["greedy_logits"].log_softmax(-1).gather(1, greedy[:, None])
    return expected["input_ids"].tolist(), greedy.tolist(), logprobs[:, 0].tolist()


def greedy_answer(gateway, prompt, tokens):
    """Its tokens and their log-probabilities."""
    body = {"model": "cheap", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    (choice,) = gateway.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]
