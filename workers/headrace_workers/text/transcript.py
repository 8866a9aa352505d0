"""One job's output, from token ids to what its client is sent."""

import codecs
from collections.abc import Sequence

from headrace_queue.jobs import Chat, Job, Text
from headrace_queue.messages import Logprob, Tokens
from headrace_workers.engine.interface import Logprobs, Output, Request
from headrace_workers.text.answer_parser import AnswerParser, Expectation
from headrace_workers.text.stops import StopMatcher
from headrace_workers.text.vocabulary import Vocabulary


class Transcript:
    """A function of the ids alone. A resumed job's delivered ids are replayed in silence, which
    brings back half a character, stop string or tool call exactly as the last worker held it."""

    def __init__(
        self, job: Job, request: Request, vocabulary: Vocabulary, expected: Expectation
    ) -> None:
        self._job, self._request, self._vocabulary = job, request, vocabulary
        self._markers = expected.markers  # the only special tokens that are not hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = AnswerParser(expected, job.id) if self._markers else None
        self._stops = StopMatcher(job.settings.stop)
        self._owes_echo = job.settings.echo and not job.delivered
        self._drops_space = vocabulary.adds_space and isinstance(job.prompt, Chat)
        for token in job.delivered:
            self._write(Tokens(), self._text_of(token))

    def advance(self, output: Output) -> Tokens:
        entry = Tokens(cached_tokens=output.cached_tokens)
        if self._request.logprobs is not None:
            entry.logprobs = []
        if self._owes_echo:
            self._owes_echo = False
            self._echo(entry, output.prompt_logprobs)

        parser, ended = self._parser, False
        for index, token in enumerate(output.tokens):
            entry.ids.append(token)
            if token in self._request.end_tokens:
                break
            self._write(entry, self._text_of(token))
            if output.logprobs and entry.logprobs is not None:
                entry.logprobs.append(self._logprob(token, output.logprobs[index]))
            if ended := self._stops.stopped or bool(parser and parser.satisfied):
                break
        if not (ended or output.finish):
            return entry

        if not self._stops.stopped:
            self._write(entry, self._utf8.decode(b"", final=True), final=True)
            entry.text += self._stops.flush()
        if ended or self._stops.stopped or output.finish == "stop":
            entry.finish = "tool_calls" if parser and parser.calls else "stop"
        else:
            entry.finish = "length"
        return entry

    def _text_of(self, token: int) -> str:
        special = self._vocabulary.special.get(token)
        piece = b"" if special and special not in self._markers else self._vocabulary.piece(token)
        if self._drops_space and piece:
            self._drops_space, piece = False, piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def _write(self, entry: Tokens, text: str, final: bool = False) -> None:
        """Stop strings are looked for in the content alone, so that they cannot cut a call."""
        if self._parser:
            parsed = self._parser.feed(text, final)
            text = parsed.content
            entry.reasoning += parsed.reasoning
            if parsed.calls:
                entry.calls = [*(entry.calls or ()), *parsed.calls]
        entry.text += self._stops.feed(text)

    def _echo(self, entry: Tokens, scores: Sequence[Logprobs] | None) -> None:
        prompt, piece = self._request.prompt, self._vocabulary.piece
        if isinstance(self._job.prompt, Text):
            entry.text = self._job.prompt.text
        else:
            entry.text = b"".join(map(piece, prompt)).decode(errors="replace")
        if scores is not None:
            scored = (self._logprob(*pair) for pair in zip(prompt[1:], scores, strict=True))
            entry.logprobs = [Logprob(piece(prompt[0]), None, []), *scored]

    def _logprob(self, token: int, scores: Logprobs) -> Logprob:
        piece = self._vocabulary.piece
        return Logprob(piece(token), scores.chosen, [(piece(t), value) for t, value in scores.top])
