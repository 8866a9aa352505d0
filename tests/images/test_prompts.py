"""Where images come to stand in a prompt, under templates that take more or less of them."""

import json
import re

import pytest
import transformers

from harness.cluster import ROOT
from headrace_queue.jobs import ChatWithImages, Image, Job, Settings
from headrace_workers.checkpoint.folder import FolderCheckpoint
from headrace_workers.engine.interface import EngineOptions, Limits
from headrace_workers.errors import BadRequest
from headrace_workers.startup.vision import plan_tower
from headrace_workers.text.chat import ChatRenderer
from headrace_workers.text.codec import Codec
from headrace_workers.text.images import ImageTexts
from headrace_workers.text.profile import profile_of
from headrace_workers.text.template import ChatTemplate
from headrace_workers.text.vocabulary import Vocabulary
from tests.images.support import picture, saved, shared_family, text_part
from tests.support.clients import user
from tests.support.models import HYBRID

IMAGE = {"type": "image"}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
LOOKED = [
    user([text_part("Like"), IMAGE]),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": [IMAGE, text_part("seen")]},
]
CALLS = (
    "{% if tools %}{% endif %}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)


def template(roles_with_parts):
    """It brackets the images that it lays out itself."""
    return (
        "{% for m in messages %}{{ m.role }}:"
        f"{{% if m.content is string or m.role not in {roles_with_parts} %}}{{{{ m.content }}}}"
        "{% else %}{% for p in m.content %}{{ p.text or '[<|image_pad|>]' }}{% endfor %}{% endif %}"
        f"{CALLS};{{% endfor %}}"
    )


def rendered(source, messages, count=2):
    profiles = {"default": profile_of(ChatTemplate(source, "a test", {}))}
    render = ChatRenderer(Vocabulary(FolderCheckpoint(HYBRID).tokenizer), profiles, {})
    chat = ChatWithImages(json.dumps(messages).encode())
    texts = ImageTexts("<|image_pad|>", "(<|image_pad|>)", ["1", "2"][:count])
    return render(chat, Job("", chat, Settings(), 0), images=texts).text


@pytest.mark.parametrize(
    ("roles", "first", "second"),
    [(["user", "tool"], "[1]", "[2]"), (["user"], "[1]", "(2)"), ([], "(1)", "(2)")],
)
def test_an_image_is_written_in_place_where_a_template_would_not_show_it(roles, first, second):
    text = rendered(template(roles), LOOKED)
    assert text.startswith(f"user:Like{first};")
    assert text.endswith(f"tool:{second}seen;")


def test_a_result_that_becomes_a_users_turn_keeps_its_image():
    text = rendered(template(["user"]).replace(CALLS, ""), LOOKED)
    assert text.endswith("user:<tool_response>\n[2]seen\n</tool_response>;")


def test_a_template_that_drops_an_image_is_a_refusal():
    only_the_last = template(["user"]).replace("in messages", "in messages[-1:]")
    with pytest.raises(BadRequest, match="2 images, but the model's chat template wrote 1"):
        rendered(only_the_last, [user([IMAGE]), user([IMAGE])])


def test_gemma_3_has_the_ids_of_its_own_processor():
    """The other families' ids are in their references."""
    folder = shared_family("gemma3-bf16")
    checkpoint, messages = FolderCheckpoint(folder), [user([IMAGE, text_part("\nWhat is it?")])]
    codec = Codec(checkpoint)
    codec.see(plan_tower(checkpoint, checkpoint.tensors, EngineOptions()).processor)
    chat = ChatWithImages(json.dumps(messages).encode(), images=[Image(saved(picture(0)))])
    request = codec.prepare(Job("", chat, Settings(), 0), "", Limits(99, 1, 99, 528)).request

    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    made = processor(text=text, images=[picture(0)], add_special_tokens=False)
    assert request.prompt == list(made["input_ids"][0])


@pytest.mark.parametrize("name", ["gemma4", "magistral", "mistral", "qwen_xml"])
def test_images_keep_their_order_in_each_format_of_calls(name):
    source = (ROOT / "tests" / "support" / "templates" / f"{name}.jinja").read_text()
    assert re.search(r"Like\(1\).*\(2\)seen", rendered(source, LOOKED), re.DOTALL)
