"""A program that runs a checkpoint as the only rank of a group, and prints what it saw as JSON.

A process group lasts as long as its process, which is why this is not done within pytest's.
"""

import json
import os
import socket
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Request
from headrace_workers.ranks.group import join
from headrace_workers.ranks.member import LOOPBACK, Member
from headrace_workers.ranks.watch import Watch
from headrace_workers.startup.loading import load_engine
from tests.ranks.support import DEVICE, DTYPE, ON_GPU, reference
from tests.support.models import run, tokens_of


def main(folder):
    listener = socket.create_server((LOOPBACK, 0))
    member = Member(0, 1, Watch(0, 1, 120), port=listener.getsockname()[1], listener=listener)
    ranks = join(member, DEVICE)
    calls, all_reduce = Counter(), dist.all_reduce

    def counted(*arguments, **options):
        calls["captured" if ON_GPU and torch.cuda.is_current_stream_capturing() else "eager"] += 1
        return all_reduce(*arguments, **options)

    dist.all_reduce = counted
    options = EngineOptions(
        DEVICE, DTYPE, max_sequences=2, step_tokens=32, cache_tokens=512, speculate=False
    )
    engine = load_engine(FolderCheckpoint(folder), options, ranks=ranks).engine
    captured = calls["captured"]
    calls.clear()
    prompt, greedy, _ = reference(folder)
    [outputs] = run(engine, Request("one", prompt, len(greedy), logprobs=0))
    return {
        "backend": dist.get_backend(ranks.shard.group),
        "captured": captured,
        "eager": calls["eager"],
        "tokens": tokens_of(outputs),
        "logprobs": [entry.chosen for output in outputs for entry in output.logprobs or ()],
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))), flush=True)
    os._exit(0)  # as a worker does
