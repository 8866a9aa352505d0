"""The time to the first token for a one-megapixel photograph, through the whole server.

    python -m benchmarks.images SCRATCH_FOLDER [--layers 4] [--repeats 9]

It adds a vision tower of the real one's shapes to `make_model`'s qwen-27b. The result is a folder
of its own, with links to the language model's files, so the text-only model stays as it is.
"""

import argparse
import base64
import io
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel

from benchmarks.serving import write_if_absent
from harness.cluster import Cluster, Gateway

SIDE = 1024
TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
}
PROCESSOR = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
}
# Special tokens that the made-up tokenizer has, and that its template does not use.
TOKENS = {
    "vision_start_token_id": "<|start|>",
    "image_token_id": "<|message|>",
    "vision_end_token_id": "<|end|>",
}
INDEX = "model.safetensors.index.json"


def add_tower(text_model: Path, folder: Path) -> None:
    config, index = (json.loads((text_model / name).read_text()) for name in ("config.json", INDEX))
    config["vision_config"] |= TOWER
    tokenizer = Tokenizer.from_file(str(text_model / "tokenizer.json"))
    config |= {key: tokenizer.token_to_id(token) for key, token in TOKENS.items()}
    tower = Qwen3_5VisionModel(Qwen3_5VisionConfig(**config["vision_config"])).bfloat16()
    tensors = tower.state_dict(prefix="model.visual.")
    index["weight_map"] |= dict.fromkeys(tensors, "tower.safetensors")

    folder.mkdir()
    save_file(tensors, folder / "tower.safetensors", {"format": "pt"})
    written = {"config.json": config, INDEX: index, "preprocessor_config.json": PROCESSOR}
    for name, values in written.items():
        (folder / name).write_text(json.dumps(values))
    for path in text_model.iterdir():
        if path.name not in written:
            (folder / path.name).symlink_to(path.resolve())


def photograph() -> list[dict[str, Any]]:
    """A new one each time, with about as much detail as a camera's JPEG has."""
    coarse = Image.frombytes("RGB", (SIDE // 8, SIDE // 8), random.randbytes(3 * (SIDE // 8) ** 2))
    file = io.BytesIO()
    coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]


def text_as_long() -> str:
    """That tokenizer makes a token of each letter."""
    return "".join(random.choices("abcdefgh", k=(SIDE // 32) ** 2 + 2)) + "What?"


def first_token(gateway: Gateway, content: object) -> tuple[float, dict[str, Any]]:
    """The milliseconds that an answer of one token takes, and its usage."""
    messages = [{"role": "user", "content": content}]
    body = json.dumps({"model": "seeing", "messages": messages, "max_tokens": 1, "temperature": 0})
    started_s = time.perf_counter()
    reply = gateway.http.post("/v1/chat/completions", content=body).raise_for_status()
    return 1000 * (time.perf_counter() - started_s), reply.json()["usage"]


def measure(model: Path, repeats: int) -> None:
    with Cluster(None) as cluster:
        gateway = cluster.serve(model, "--served-model-name", "seeing", key=None)
        (card,), same = gateway.workers(), photograph()
        print(f"On {card['device']}, start-up took", card["phase_seconds"])
        cases = {"a new image": photograph, "the same image": lambda: same, "text": text_as_long}
        for name, content in cases.items():
            first_ms, _ = first_token(gateway, content())
            times, usages = zip(
                *(first_token(gateway, content()) for _ in range(repeats)), strict=True
            )
            cached = usages[-1]["prompt_tokens_details"]["cached_tokens"]
            print(
                f"{name}: {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f}, "
                f"after a first of {first_ms:.0f}), for {usages[-1]['prompt_tokens']} tokens of "
                f"which {cached} were cached"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="of the language model")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    text_model = args.folder / (f"qwen-27b-{args.layers}" if args.layers else "qwen-27b")
    write_if_absent("qwen-27b", text_model, args.layers)
    model = text_model.with_name(f"{text_model.name}-with-tower")
    if not model.exists():
        add_tower(text_model, model)
    measure(model, args.repeats)


if __name__ == "__main__":
    main()
