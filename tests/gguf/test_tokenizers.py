import pytest
from gguf import TokenType

from headrace_workers.checkpoint.config import Config
from headrace_workers.checkpoint.gguf.tokenizer import tokenizer_of
from headrace_workers.checkpoint.source import open_checkpoint
from headrace_workers.text.vocabulary import Vocabulary
from tests.gguf.support import SMALL, edited

PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "ab": -2.0, "▁a": -1.0, "▁▁": -5.0, "▁▁▁": -5.0}


def sentencepiece(**settings):
    listed = [
        *((token, TokenType.CONTROL) for token in ("<s>", "</s>")),
        ("<end_of_turn>", TokenType.NORMAL),
        *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in "é".encode()),
        *((piece, TokenType.NORMAL) for piece in PIECES),
        ("[PAD12]", TokenType.UNUSED),
    ]
    tokens, types = zip(*listed, strict=True)
    values = {"model": "llama", "tokens": tokens, "token_type": [*map(int, types)]}
    values |= {"scores": [PIECES.get(token, 0) for token in tokens]}
    values |= {"bos_token_id": 0, "eos_token_id": 1, **settings}
    config = Config({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "file")
    return Vocabulary(tokenizer_of(config)), tokens


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("ab", {}, "<s> ▁a b"),  # the best score goes first
        ("ab", {"add_space_prefix": False, "add_bos_token": False}, "ab"),
        ("b</s>a", {}, "<s> ▁ b </s> ▁a"),
        ("   ", {}, "<s> ▁▁▁ ▁"),  # of equal scores, the leftmost
        ("é", {}, "<s> ▁ <0xC3> <0xA9>"),
    ],
)
def test_sentencepiece_joins_by_score(text, settings, expected):
    vocabulary, tokens = sentencepiece(**settings)
    assert " ".join(tokens[id] for id in vocabulary.encode(text, True)) == expected


def test_a_turn_s_end_is_known_by_its_spelling_and_padding_has_no_text():
    vocabulary, tokens = sentencepiece()
    assert {tokens[id] for id in vocabulary.end_tokens} == {"</s>", "<end_of_turn>"}
    assert vocabulary.piece(tokens.index("[PAD12]")) == b""


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_gets_one_start_token_whether_or_not_its_template_writes_it(start, tmp_path):
    settings = {
        "tokenizer.chat_template": start + "{{ messages }}",
        "tokenizer.chat_template.tool_use": start + "{{ tools }}",
        "tokenizer.ggml.add_bos_token": True,
    }
    templates = open_checkpoint(str(edited(SMALL, tmp_path / "a.gguf", settings))).chat_templates
    assert {name: template.source for name, template in templates.items()} == {
        "default": "{{ bos_token }}{{ messages }}",
        "tool_use": "{{ bos_token }}{{ tools }}",
    }


def test_recommended_sampling_is_read(tmp_path):
    file = edited(SMALL, tmp_path / "a.gguf", {"general.sampling.temp": 0.6})
    assert open_checkpoint(str(file)).generation_config.number("temperature") == 0.6
