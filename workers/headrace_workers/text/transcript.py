"""One job's output, from token ids to what its client is sent."""

import codecs
from collections.abc import Iterator, Sequence

from headrace_queue.jobs import Chat, Job, Text
from headrace_queue.messages import Logprob, Tokens
from headrace_workers.engine.interface import Logprobs, Output, Request
from headrace_workers.text.answer_parser import AnswerParser, Expectation
from headrace_workers.text.stops import StopMatcher
from headrace_workers.text.vocabulary import Vocabulary

_ECHO_PIECE_LOGPROBS = 2048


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

    def echo(self, output: Output) -> Iterator[Tokens] | None:
        """The prompt in pieces, if it is to be sent before this output."""
        owed, self._owes_echo = self._owes_echo, False
        return self._echo_pieces(output.prompt_logprobs, output.cached_tokens) if owed else None

    def advance(self, output: Output) -> Tokens:
        entry = Tokens(cached_tokens=output.cached_tokens)
        if self._request.logprobs is not None:
            entry.logprobs = []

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

    def _echo_pieces(self, scores: Sequence[Logprobs] | None, cached: int) -> Iterator[Tokens]:
        prompt, piece = self._request.prompt, self._vocabulary.piece
        if isinstance(self._job.prompt, Text):
            text = self._job.prompt.text
        else:
            text = b"".join(map(piece, prompt)).decode(errors="replace")
        if scores is None:
            yield Tokens(text=text, cached_tokens=cached, partial=True)
            return
        first = Logprob.of(piece(prompt[0]), None, [])
        yield Tokens(text=text, cached_tokens=cached, logprobs=[first], partial=True)
        step = _ECHO_PIECE_LOGPROBS // (1 + (self._request.logprobs or 0))
        for start in range(0, len(scores), step):
            pairs = zip(
                prompt[start + 1 : start + 1 + step], scores[start : start + step], strict=True
            )
            yield Tokens(logprobs=[self._logprob(*pair) for pair in pairs], partial=True)

    def _logprob(self, token: int, scores: Logprobs) -> Logprob:
        piece = self._vocabulary.piece
        return Logprob.of(
            piece(token), scores.chosen, [(piece(t), value) for t, value in scores.top]
        )
