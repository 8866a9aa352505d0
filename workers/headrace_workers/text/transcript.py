"""One job's output, from token ids to what its client is sent."""

import codecs
from collections.abc import Sequence

from headrace_queue.jobs import Chat, Job, Text
from headrace_queue.messages import Logprob, Tokens
from headrace_workers.engine.interface import Logprobs, Output, Request
from headrace_workers.text.stops import StopMatcher
from headrace_workers.text.vocabulary import Vocabulary


class Transcript:
    """A function of the ids alone. A resumed job's delivered ids are replayed in silence, which
    brings back half a character, or half a stop string, exactly as the last worker held it."""

    def __init__(self, job: Job, request: Request, vocabulary: Vocabulary) -> None:
        self._job, self._request, self._vocabulary = job, request, vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopMatcher(job.settings.stop)
        self._owes_echo = job.settings.echo and not job.delivered
        self._drops_space = vocabulary.adds_space and isinstance(job.prompt, Chat)
        for token in job.delivered:
            self._text_of(token)

    def advance(self, output: Output) -> Tokens:
        entry = Tokens(cached_tokens=output.cached_tokens)
        logprobs: list[Logprob] = []
        if self._owes_echo:
            self._owes_echo = False
            entry.text, logprobs = self._echo(output.prompt_logprobs)

        text = ""
        for index, token in enumerate(output.tokens):
            entry.ids.append(token)
            if token in self._request.end_tokens:
                break
            text += self._text_of(token)
            if output.logprobs:
                logprobs.append(self._logprob(token, output.logprobs[index]))
            if self._stops.stopped:
                break
        if output.finish and not self._stops.stopped:
            text += self._stops.feed(self._utf8.decode(b"", final=True)) + self._stops.flush()

        entry.text += text
        entry.logprobs = None if self._request.logprobs is None else logprobs
        if self._stops.stopped or output.finish == "stop":
            entry.finish = "stop"
        elif output.finish:
            entry.finish = "length"
        return entry

    def _text_of(self, token: int) -> str:
        piece = b"" if token in self._vocabulary.special else self._vocabulary.piece(token)
        if self._drops_space and piece:
            self._drops_space, piece = False, piece.removeprefix(b" ")
        return self._stops.feed(self._utf8.decode(piece))

    def _echo(self, scores: Sequence[Logprobs] | None) -> tuple[str, list[Logprob]]:
        prompt, piece = self._request.prompt, self._vocabulary.piece
        if isinstance(self._job.prompt, Text):
            text = self._job.prompt.text
        else:
            text = b"".join(map(piece, prompt)).decode(errors="replace")
        if scores is None:
            return text, []
        scored = (self._logprob(*pair) for pair in zip(prompt[1:], scores, strict=True))
        return text, [Logprob(piece(prompt[0]), None, []), *scored]

    def _logprob(self, token: int, scores: Logprobs) -> Logprob:
        piece = self._vocabulary.piece
        return Logprob(piece(token), scores.chosen, [(piece(t), value) for t, value in scores.top])
