"""Processes that each hold a rank's share of a model, joined over gloo on loopback.

Every rank runs the same check on an engine of its own. The engines plan the same steps, so they
meet at each collective. On a GPU they share the first card.
"""

import hashlib
import multiprocessing
import os
import traceback
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from headrace_workers.model import decoder
from headrace_workers.model.parts.embedding import Embedding
from headrace_workers.model.shard import WHOLE, Shard
from headrace_workers.startup import loading
from tests.support.drafting import drafting

DEVICE, DTYPE = ("cuda", "float16") if torch.cuda.is_available() else ("cpu", "float32")


def some_of(parameter, cases, *representatives):
    """A few cases stand for the rest, unless HEADRACE_TEST_SPLIT_ALL is set."""
    named = {getattr(case, "name", case): case for case in cases}
    if not os.environ.get("HEADRACE_TEST_SPLIT_ALL"):
        named = {name: case for name, case in named.items() if name in representatives}
    return pytest.mark.parametrize(parameter, named.values(), ids=named)


class Ranks:
    def __init__(self, size, tmp_path_factory):
        self._size, self._tmp_path_factory = size, tmp_path_factory
        self._processes, self._pipes = [], []

    def run(self, check, *args):
        """Returns what `check` does, which must be equal on every rank, as all logits must be."""
        if not self._processes:
            self._start()
        try:
            (result, digests), *others = self._results(check, args)
        except BaseException:
            self.stop()  # the other ranks may be waiting in a collective
            raise
        assert digests, "the check ran no split model"
        assert others == [(result, digests)] * len(others)
        return result

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _results(self, check, args):
        for pipe in self._pipes:
            pipe.send((check, args))
        results = {}
        while len(results) < self._size:
            for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                failure, results[pipe] = pipe.recv()
                if failure:
                    pytest.fail(failure, pytrace=False)
        return results.values()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        rendezvous = self._tmp_path_factory.mktemp("ranks") / "rendezvous"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._size, rendezvous, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", rendezvous.as_uri(), timedelta(minutes=3), world_size=size, rank=rank
    )
    shard = Shard(rank, size, dist.group.WORLD)
    while True:
        check, args = pipe.recv()
        try:
            # The clock would have each rank choose other drafts.
            with pytest.MonkeyPatch.context() as patch, drafting():
                _split_every_model(patch, shard)
                digests = _record_logits(patch)
                pipe.send((None, (check(*args), digests)))
        except (Exception, pytest.fail.Exception):
            pipe.send((f"On rank {rank}:\n{traceback.format_exc()}", None))


def _split_every_model(patch, shard):
    """The engine is not told, so it runs as it does alone. gloo's calls cannot be captured."""
    for_shard = decoder.blueprint

    def hidden(blueprint):
        with_head = blueprint.with_draft_head and hidden(blueprint.with_draft_head)
        return replace(blueprint, shard=WHOLE, replayable=False, with_draft_head=with_head)

    patch.setattr(decoder, "blueprint", lambda spec, _: hidden(for_shard(spec, shard)))
    # Each rank plans for itself, so all must find the same memory free.
    hardware = replace(loading.find_hardware(DEVICE), free_bytes=8 << 30)
    patch.setattr(loading, "find_hardware", lambda _: hardware)


def _record_logits(patch):
    digests, logits = [], Embedding.logits

    def recording(self, hidden):
        result = logits(self, hidden)
        both = torch.cat([hidden.float(), result], dim=1)
        digests.append(hashlib.sha256(both.cpu().numpy().tobytes()).hexdigest())
        return result

    patch.setattr(Embedding, "logits", recording)
    return digests
