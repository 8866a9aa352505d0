"""One job's output, from token ids to what its client is sent."""

import codecs
from collections.abc import Iterator

from headrace_queue.jobs import Chat, Job, Text
from headrace_queue.messages import Extras, Logprob, Tokens
from headrace_workers.engine.interface import Logprobs, Output, Request
from headrace_workers.text import echo
from headrace_workers.text.answer import Parsed
from headrace_workers.text.answer_parser import AnswerParser
from headrace_workers.text.prediction import accepted_and_rejected
from headrace_workers.text.prompts import ReadPrompt
from headrace_workers.text.stops import StopMatcher
from headrace_workers.text.vocabulary import Vocabulary

_SURROGATES = range(0xD800, 0xE000)  # no decoded text holds one


class Transcript:
    """A function of the ids alone. A resumed job's delivered ids are replayed in silence, which
    brings back half a character, stop string or tool call exactly as the last worker held it."""

    def __init__(
        self, job: Job, request: Request, vocabulary: Vocabulary, read: ReadPrompt
    ) -> None:
        self._job, self._request, self._vocabulary = job, request, vocabulary
        settings, format = job.settings, read.format
        markers = format.markers(read.expected) if format else ()
        self._parser = AnswerParser(format, read.expected, job.id) if format and markers else None
        self._hidden = vocabulary.special_outside(markers) if settings.skip_special_tokens else {}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

        # A hidden token that a stop string spells travels as a character that is never sent.
        spelled = [t for t in vocabulary.special_within(settings.stop) if t in self._hidden]
        self._stand_ins = dict(zip(spelled, map(chr, _SURROGATES), strict=False))
        self._spellings = {ord(mark): self._hidden[t] for t, mark in self._stand_ins.items()}
        self._erasures = dict.fromkeys(self._spellings)
        stops = {*settings.stop, *map(self._with_stand_ins, settings.stop)} - {""}
        self._stops = StopMatcher(list(stops)) if stops else None

        self._stop: str | None = None
        self._called = False
        self._tokens_before_stops = settings.min_tokens
        self._owes_prompt = not job.delivered and (settings.echo or request.score_prompt)
        opens_turn = isinstance(job.prompt, Chat) and not read.expected.continues
        self._drops_space = vocabulary.adds_space and opens_turn
        self._prediction = read.prediction
        self._written: list[int] = []  # kept only to compare with a prediction
        for token in job.delivered:
            self._write(Tokens(), token)

    def echo(self, output: Output) -> Iterator[Tokens] | None:
        """The prompt in pieces, if it is to be sent before this output."""
        owed, self._owes_prompt = self._owes_prompt, False
        return self._prompt(output.prompt_logprobs or [], output.cached_tokens) if owed else None

    def advance(self, output: Output) -> Tokens:
        entry = Tokens(cached_tokens=output.cached_tokens)
        alternatives = self._job.settings.logprobs
        if alternatives is not None:
            entry.logprobs = []

        parser, ended, end_token = self._parser, False, None
        reasoned: list[int] = []  # how many characters, before each token
        for index, token in enumerate(output.tokens):
            entry.ids.append(token)
            reasoned.append(len(entry.reasoning))
            if token in self._request.end_tokens:
                end_token = token
                break
            self._write(entry, token)
            if output.logprobs and entry.logprobs is not None:
                scores = output.logprobs[index]
                logprob = echo.logprob_of(token, scores, alternatives or 0, self._vocabulary)
                logprob.characters = 0 if token in self._hidden else None
                entry.logprobs.append(logprob)
            ended = self._stop is not None or (parser is not None and parser.satisfied)
            if ended:
                break
        if ended or output.finish:
            self._finish(entry, end_token, cut_short=not ended and output.finish != "stop")
        if entry.reasoning and len(reasoned) > 1:
            count = len({*reasoned, len(entry.reasoning)}) - 1  # of tokens that added some
            if count < len(reasoned):
                entry.extras = entry.extras or Extras()
                entry.extras.reasoning_tokens = count
        if self._erasures:
            self._erase_stand_ins(entry)
        return entry

    def _write(self, entry: Tokens, token: int) -> None:
        if self._prediction:
            self._written.append(token)
        if token in self._hidden:
            text = self._stand_ins.get(token, "")
        else:
            piece = self._vocabulary.piece(token)
            if self._drops_space and piece:
                self._drops_space, piece = False, piece.removeprefix(b" ")
            text = self._utf8.decode(piece)
        self._tokens_before_stops -= 1
        if self._parser:
            self._add(entry, self._parser.feed(text))
        else:
            self._say(entry, text)

    def _add(self, entry: Tokens, parsed: Parsed) -> None:
        """Stop strings are looked for in the content alone, so that they cannot cut a call."""
        entry.reasoning += parsed.reasoning
        said = 0
        for call in parsed.calls or ():
            self._say(entry, parsed.content[said : call.text_before])
            if self._stop is not None:
                return
            self._release_held(entry)
            said, call.text_before = call.text_before, len(entry.text.translate(self._erasures))
            entry.calls, self._called = [*(entry.calls or ()), call], True
        self._say(entry, parsed.content[said:])

    def _say(self, entry: Tokens, text: str) -> None:
        if self._stops is None or self._tokens_before_stops > 0:
            entry.text += text
        elif self._stop is None:
            entry.text += self._stops.feed(text)
            self._stop = self._stops.found

    def _release_held(self, entry: Tokens) -> None:
        if self._stops:
            entry.text += self._stops.flush()

    def _finish(self, entry: Tokens, end_token: int | None, cut_short: bool) -> None:
        settings = self._job.settings
        if self._stop is None:
            rest = self._utf8.decode(b"", final=True)
            if self._parser:
                self._add(entry, self._parser.feed(rest))
                self._add(entry, self._parser.finish(cut_short))
            else:
                self._say(entry, rest)
            self._release_held(entry)

        stop = self._stop and self._stop.translate(self._spellings)
        ending = stop or ""
        if stop is None and end_token is not None:
            spelling = self._vocabulary.piece(end_token).decode(errors="replace")
            stop = spelling if spelling in settings.stop else None
            ending = "" if end_token in self._hidden and not stop else spelling
        if settings.include_stop:
            entry.text += ending
        predicted = self._prediction
        counts = accepted_and_rejected(predicted, self._written) if predicted else None
        if stop or counts:
            entry.extras = Extras(stop=stop, prediction=counts)
        if cut_short and not stop:
            entry.finish = "length"
        else:
            entry.finish = "tool_calls" if self._called else "stop"

    def _with_stand_ins(self, stop: str) -> str:
        for mark, spelling in self._spellings.items():
            stop = stop.replace(spelling, chr(mark))
        return stop

    def _erase_stand_ins(self, entry: Tokens) -> None:
        entry.text = entry.text.translate(self._erasures)
        entry.reasoning = entry.reasoning.translate(self._erasures)
        for call in entry.calls or ():
            call.arguments = call.arguments.translate(self._erasures)

    def _prompt(self, scores: list[Logprobs], cached: int) -> Iterator[Tokens]:
        ids, settings, vocabulary = self._request.prompt, self._job.settings, self._vocabulary
        if settings.echo:
            if isinstance(self._job.prompt, Text) and not settings.truncate_prompt:
                text = self._job.prompt.text
            else:
                text = b"".join(map(vocabulary.piece, ids)).decode(errors="replace")
            none_yet: list[Logprob] | None = None if settings.logprobs is None else []
            yield Tokens(text=text, logprobs=none_yet, cached_tokens=cached, partial=True)
            if settings.logprobs is not None:
                yield from echo.echoed_logprobs(text, ids, scores, settings.logprobs, vocabulary)
        if settings.prompt_logprobs is not None:
            yield from echo.ranked_logprobs(ids, scores, settings.prompt_logprobs, vocabulary)
