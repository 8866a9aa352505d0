"""Prints results.json as the tables of docs/performance.md, and draws its plot.

python -m benchmarks.report
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.load import WORKLOADS

RESULTS = Path(__file__).with_name("results.json")
PLOT = Path(__file__).parents[1] / "docs" / "performance.svg"
BYTES_S, FLOPS = 3.02e12, 989e12  # an H100 SXM


class Goal(NamedTuple):
    peer: int | None = None  # vLLM 0.26.0 on the same kind of card, in tokens a second
    target: int | None = None


class Costs(NamedTuple):
    layer_flops: float  # for a token
    head_flops: float
    key_flops: int  # for a token, and each token that it attends to
    key_bytes: int
    state_bytes: float = 0  # for a sequence
    window: int = 0  # and the same two costs of a key again, for the layers that have the window
    window_key_flops: int = 0
    window_key_bytes: int = 0
    expert_bytes: float = 0  # of all the routed experts
    expert_share: float = 0  # that a token uses


class Subject(NamedTuple):
    title: str
    step_bytes: float  # of the weights that every step reads
    costs: Costs
    goals: dict[str, Goal]  # with `--speculate off`
    speculating_goals: dict[str, Goal] = {}  # noqa: RUF012
    counts: bool = False
    layer_speed: int = 1  # the tensor cores are twice as fast in FP8

    @property
    def has_peer(self) -> bool:
        return any(goal.peer for goal in self.goals.values())


LLAMA = Costs(13.96e9, 1.05e9, 524_288, 131_072)
SUBJECTS = {
    "qwen-27b": Subject(
        "Qwen3.5-27B, 4-bit",
        15.15e9,
        Costs(48.7e9, 2.54e9, 393_216, 65_536, state_bytes=151e6),
        {
            "c1": Goal(85, 135),
            "c8": Goal(572, 750),
            "c32": Goal(1463, 1600),
            "c128": Goal(2355, 2450),
            "prefill": Goal(10_555, 10_600),
            "long": Goal(265, 275),
            "shared-prefix": Goal(1467, 1700),
        },
        {"c1": Goal(150, 280), "c8": Goal(547, 1100), "c32": Goal(1360, 2000)},
        counts=True,
    ),
    "qwen-35b-a3b": Subject(
        "Qwen3.5-35B-A3B, 4-bit",
        1.79e9,
        Costs(4.88e9, 1.02e9, 163_840, 20_480, 62.9e6, expert_bytes=16.6e9, expert_share=8 / 256),
        {
            "c1": Goal(198, 400),
            "c8": Goal(1072, 1800),
            "c32": Goal(2452, 3100),
            "c128": Goal(5092, 5400),
            "prefill": Goal(32_320, 34_000),
            "long": Goal(802, 850),
            "shared-prefix": Goal(1805, 2500),
        },
        {"c1": Goal(234, 650), "c8": Goal(871, 2300), "c32": Goal(1813, 3700)},
        counts=True,
    ),
    "gpt-oss-20b": Subject(
        "gpt-oss-20b, MXFP4",
        2.44e9,
        Costs(6.05e9, 1.16e9, 196_608, 24_576, 0, 128, 196_608, 24_576, 10.15e9, 4 / 32),
        {
            "c1": Goal(325, 420),
            "c8": Goal(1462, 1650),
            "c32": Goal(3193, 3800),
            "c128": Goal(6886, 7500),
            "c256-decode": Goal(11_280, 12_500),
            "prefill": Goal(63_626, 64_000),
            "long": Goal(1102, 1150),
            "shared-prefix": Goal(2067, 3000),
        },
        counts=True,
    ),
    "gemma-31b": Subject(
        "Gemma 4 31B, 4-bit",
        17.9e9,
        Costs(58.6e9, 2.82e9, 655_360, 81_920, 0, 1024, 1_638_400, 819_200),
        dict.fromkeys(("c1", "c8", "c32", "prefill"), Goal()),
    ),
    "gemma-26b-a4b": Subject(
        "Gemma 4 26B-A4B, NVFP4",
        2.42e9,
        Costs(6.17e9, 1.48e9, 163_840, 20_480, 0, 1024, 409_600, 204_800, 12.85e9, 8 / 128),
        dict.fromkeys(("c1", "c8", "c32", "prefill"), Goal()),
    ),
    "llama-8b-gptq": Subject(
        "Llama-3.1-8B, GPTQ",
        4.65e9,
        LLAMA,
        {
            "c1": Goal(266, 460),
            "c8": Goal(1692, 2400),
            "c32": Goal(4524, 5200),
            "c128": Goal(7650, 8000),
            "c256-decode": Goal(10_799, 15_000),
            "prefill": Goal(35_336, 36_000),
            "long": Goal(684, 700),
            "shared-prefix": Goal(3534, 4200),
            "c1, top_p": Goal(224, 380),
            "c32, top_p": Goal(4321, 5000),
        },
    ),
    "llama-8b-int4": Subject(
        "Llama-3.1-8B, 4-bit", 4.65e9, LLAMA, {"edit": Goal()}, {"edit": Goal(420, 1100)}
    ),
    "llama-8b-q4_k_m": Subject(
        "Llama-3.1-8B, GGUF Q4_K_M",
        4.62e9,
        LLAMA,
        {"c1": Goal(target=330), "c32": Goal(target=4500)},
    ),
    "llama-8b-fp8": Subject(
        "Llama-3.1-8B, FP8",
        8.03e9,
        LLAMA,
        {
            "c1": Goal(239, 300),
            "c8": Goal(1713, 2050),
            "c32": Goal(4960, 5300),
            "c128": Goal(9862, 10_200),
            "c256-decode": Goal(13_236, 18_000),
            "prefill": Goal(54_059, 55_000),
            "long": Goal(859, 900),
            "shared-prefix": Goal(3726, 6000),
            "four-prefixes": Goal(3595, 5200),
        },
        layer_speed=2,
    ),
    "llama-8b-bf16": Subject(
        "Llama-3.1-8B, bf16",
        15.01e9,
        LLAMA,
        {
            "c1": Goal(152, 160),
            "c8": Goal(1111, 1150),
            "c32": Goal(3439, 3500),
            "c128": Goal(7364, 7400),
            "c256-decode": Goal(10_433, 14_000),
            "prefill": Goal(37_952, 38_000),
            "long": Goal(642, 650),
            "shared-prefix": Goal(2818, 3000),
            "c1, top_p": Goal(149, 155),
            "c32, top_p": Goal(3350, 3400),
        },
    ),
}


def limit(name: str, subject: Subject) -> float:
    """Prefill at peak arithmetic, then each decode step at the slower of that and memory."""
    load, costs = WORKLOADS[name.partition(",")[0]], subject.costs
    shared = load.shared * load.prefixes
    fresh = load.prompt - load.shared
    layer_flops = costs.layer_flops / subject.layer_speed
    token_flops = layer_flops + costs.key_flops * (load.shared + fresh / 2)
    token_flops += costs.window_key_flops * min(costs.window, load.shared + fresh / 2)
    prefill_s = load.clients * fresh * token_flops / FLOPS
    own_bytes = costs.key_bytes * (fresh + load.output / 2) + costs.state_bytes
    own_bytes += costs.window_key_bytes * min(costs.window, fresh + load.output / 2)
    step_bytes = subject.step_bytes + costs.key_bytes * shared + load.clients * own_bytes
    step_bytes += costs.expert_bytes * (1 - (1 - costs.expert_share) ** load.clients)
    step_s = max(step_bytes / BYTES_S, load.clients * (layer_flops + costs.head_flops) / FLOPS)
    counted = load.prompt if name == "prefill" else load.output
    return load.clients * counted / (prefill_s + (load.output - 1) * step_s)


def table(subject: Subject, result: dict[str, Any]) -> str:
    names = list(subject.goals | subject.speculating_goals)
    speculating, plain = (
        {name: figures["tokens_s"] for name, figures in result.get(run, {}).items()}
        for run in ("speculating", "workloads")
    )

    def peers(goals: dict[str, Goal]) -> dict[str, str]:
        return {name: f"{goal.peer:,}" for name, goal in goals.items() if goal.peer}

    rows = {
        subject.title: {name: f"`{name}`" for name in names},
        "---": dict.fromkeys(names, "---"),
        "Headrace": {name: f"{value:,.0f}" for name, value in speculating.items()},
        "Headrace, `--speculate off`": {name: f"{value:,.0f}" for name, value in plain.items()},
        "Its share of the limit": {
            name: f"{value / limit(name, subject):.0%}" for name, value in plain.items()
        },
        "vLLM": peers(subject.goals),
        "vLLM, speculating": peers(subject.speculating_goals),
    }
    return "".join(
        f"| {' | '.join([label, *(cells.get(name, '') for name in names)])} |\n"
        for label, cells in rows.items()
        if cells
    )


def plot(results: dict[str, Any]) -> str:
    """Bars as a share of the hardware's limit, so that every workload has the same scale.

    Neither server speculates here, since drafts can take one past the limit.
    """
    compared = {model: subject for model, subject in SUBJECTS.items() if subject.has_peer}
    marks = []
    for number, (model, subject) in enumerate(compared.items()):
        left, heading = 100 + 370 * (number % 3), 24 + 330 * (number // 3)
        marks.append(f'<text x="{left}" y="{heading}" font-weight="bold">{subject.title}</text>')
        for row, (name, goal) in enumerate(subject.goals.items()):
            top, ours = heading + 14 + 36 * row, results[model]["workloads"][name]["tokens_s"]
            marks.append(f'<text x="{left - 8}" y="{top + 18}" text-anchor="end">{name}</text>')
            marks.append(f'<rect x="{left}" y="{top}" width="260" height="28" fill="#f0f2f5"/>')
            for y, value, colour in ((top, ours, "#0b6bcb"), (top + 14, goal.peer, "#9aa4b2")):
                width = round(260 * value / limit(name, subject))
                marks.append(
                    f'<rect x="{left}" y="{y}" width="{width}" height="14" fill="{colour}"/>'
                )
                marks.append(f'<text x="{left + width + 5}" y="{y + 11}">{value:,.0f}</text>')
    for x, colour, label in (
        (100, "#0b6bcb", "Headrace, not speculating"),
        (310, "#9aa4b2", "vLLM 0.26.0"),
        (430, "#f0f2f5", "The H100's limit"),
    ):
        marks.append(f'<rect x="{x}" y="740" width="14" height="14" fill="{colour}"/>')
        marks.append(f'<text x="{x + 20}" y="751">{label}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1130 768" {font}>'
    return "\n".join(
        [opening, '<rect width="1130" height="768" fill="white"/>', *marks, "</svg>\n"]
    )


def main() -> None:
    results = json.loads(RESULTS.read_text())
    for model, subject in SUBJECTS.items():
        print(table(subject, results[model]))
    PLOT.write_text(plot(results))


if __name__ == "__main__":
    main()
