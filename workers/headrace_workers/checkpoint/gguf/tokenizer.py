"""A GGUF file's vocabulary, as a tokenizer.json that gives the ids that llama.cpp gives."""

from typing import Any, NamedTuple

from gguf import TokenType

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.interface import StoredTokenizer
from headrace_workers.errors import StartupError

Json = dict[str, Any]

_KEY = "tokenizer.ggml."
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
_SPECIAL = (TokenType.UNKNOWN, TokenType.CONTROL)
_WHOLE = (*_SPECIAL, TokenType.USER_DEFINED)  # these are matched before anything else

# A file has room for one end token of each kind, so like llama.cpp we know the rest by spelling.
_END_TOKENS = {
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama
    *("<|endoftext|>", "<|im_end|>", "<｜end▁of▁sentence｜>"),  # Qwen, and DeepSeek's tunes of it
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(letters: str, digits: str) -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, marks, _SPACES])


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class _Splitting(NamedTuple):
    """How byte-level BPE cuts a text into words, and what else goes with that name."""

    patterns: tuple[str, ...]
    ignores_merges: bool = False  # a word that is a token already is taken whole
    adds_bos: bool = False  # where the file does not say


_LLAMA3_WORDS = (_by_letters(r"\p{L}", r"\p{N}{1,3}"),)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _Splitting(_LLAMA3_WORDS, True, True),
        "smaug-bpe dbrx": _Splitting(_LLAMA3_WORDS),
        "qwen2 deepseek-r1-qwen": _Splitting((_by_letters(r"\p{L}", r"\p{N}"),)),
        "qwen35": _Splitting((_by_letters(r"\p{L}\p{M}", r"\p{N}"),)),
        "tekken": _Splitting((_by_case("", r"\p{N}"),), True, True),
        "gpt-4o": _Splitting((_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    }.items()
    for name in names.split()
}


def tokenizer_of(settings: Config) -> StoredTokenizer:
    tokens: list[str] = settings.get(list[str], _KEY + "tokens")
    types = _for_each_token(settings, int, "token_type", len(tokens), TokenType.NORMAL)
    while types and types[-1] == TokenType.UNUSED:  # these only fill the embedding's spare rows
        del tokens[-1], types[-1]

    def id_of(role: str) -> int | None:
        found: int | None = settings.get(int, f"{_KEY}{role}_token_id", default=None)
        return found if found is not None and 0 <= found < len(tokens) else None

    ends = {id for role in ("eos", "eot", "eom") if (id := id_of(role)) is not None}
    ends |= {id for id, token in enumerate(tokens) if token in _END_TOKENS}
    types = [TokenType.CONTROL if id in ends else own for id, own in enumerate(types)]
    ids = {name: id_of(role) for name, role in _NAMED_TOKENS.items()}
    named = {f"{name}_token": tokens[id] for name, id in ids.items() if id is not None}

    description = _pipeline(settings, tokens, types) | {
        "added_tokens": [
            {"id": id, "content": tokens[id], "special": own in _SPECIAL}
            | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            for id, own in enumerate(types)
            if own in _WHOLE
        ],
        "post_processor": _starting_with(tokens, ids["bos"]) if adds_bos(settings) else None,
    }
    origin = settings.origin
    return StoredTokenizer(description, origin, Config({}, origin), named, frozenset(ends))


def adds_bos(settings: Config) -> bool:
    usual = settings.text(_KEY + "model") != "gpt2" or _splitting(settings).adds_bos
    return settings.flag(_KEY + "add_bos_token", default=usual)


def _for_each_token(settings: Config, kind: Any, key: str, count: int, usual: Any) -> list[Any]:
    found = settings.get(list[kind], _KEY + key, default=[usual] * count)
    if len(found) < count:
        raise settings.error(f'"{_KEY}{key}" has {len(found)} entries for {count} tokens')
    return found[:count]


def _pipeline(settings: Config, tokens: list[str], types: list[int]) -> Json:
    kind = settings.text(_KEY + "model")
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}}
    if kind == "gpt2":
        return _byte_level(model | {"merges": _listed_merges(settings)}, _splitting(settings))
    if kind == "gemma4":
        return _sentencepiece(model | {"merges": _listed_merges(settings)}, adds_space=False)
    if kind == "llama":
        scores = _for_each_token(settings, float, "scores", len(tokens), 0.0)
        each = zip(tokens, scores, types, strict=True)
        merges = _merges_by_score({token: score for token, score, own in each if own not in _WHOLE})
        adds_space = settings.flag(_KEY + "add_space_prefix", default=True)
        return _sentencepiece(model | {"merges": merges}, adds_space)
    raise StartupError(
        f'{settings.origin} has a tokenizer of the kind "{kind}". From GGUF, Headrace reads gpt2, '
        "llama and gemma4. Use a safetensors copy of the model."
    )


def _splitting(settings: Config) -> _Splitting:
    name = settings.text(_KEY + "pre", default="")
    if name not in _SPLITTINGS:
        finding = f'has the pre-tokenizer "{name}"' if name else "does not name its pre-tokenizer"
        raise StartupError(
            f"{settings.origin} {finding}. Headrace knows {', '.join(_SPLITTINGS)}. Use a GGUF "
            "file with one of those, or a safetensors copy of the model."
        )
    return _SPLITTINGS[name]


def _listed_merges(settings: Config) -> list[tuple[str, str]]:
    merges: list[str] = settings.get(list[str], _KEY + "merges")
    return [merge.partition(" ")[::2] for merge in merges]


def _merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token, and of equals the leftmost.

    A token grows from the left, so there the pair with the longer left side comes first.
    """
    pairs = [
        (token[:cut], token[cut:])
        for token in scores
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _byte_level(model: Json, splitting: _Splitting) -> Json:
    as_bytes: Json = {"type": "ByteLevel"}
    as_bytes |= dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "model": model | {"ignore_merges": splitting.ignores_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }


def _sentencepiece(model: Json, adds_space: bool) -> Json:
    normalizers: list[Json] = [_replacing(" ", "▁")]
    decoders: list[Json] = [_replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model | {"byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replacing(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _starting_with(tokens: list[str], id: int | None) -> Json | None:
    if id is None:
        return None
    start = {"SpecialToken": {"id": tokens[id], "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {tokens[id]: {"id": tokens[id], "ids": [id], "tokens": [tokens[id]]}},
    }
