"""Prints results.json as the table of docs/performance.md, and draws its plot.

python -m benchmarks.report
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.load import WORKLOADS

RESULTS = Path(__file__).with_name("results.json")
PLOT = Path(__file__).parents[1] / "docs" / "performance.svg"


class Goal(NamedTuple):
    peer: int  # vLLM 0.26.0 on the same kind of card, in tokens a second
    target: int


GOALS = {
    "c1": {"gptq": Goal(266, 400), "bf16": Goal(152, 160)},
    "c8": {"gptq": Goal(1692, 2400), "bf16": Goal(1111, 1150)},
    "c32": {"gptq": Goal(4524, 5200), "bf16": Goal(3439, 3500)},
    "c128": {"gptq": Goal(7650, 8000), "bf16": Goal(7364, 7400)},
    "c256-decode": {"gptq": Goal(10_799, 15_000), "bf16": Goal(10_433, 14_000)},
    "prefill": {"gptq": Goal(35_336, 36_000), "bf16": Goal(37_952, 38_000)},
    "long": {"gptq": Goal(684, 700), "bf16": Goal(642, 650)},
    "shared-prefix": {"gptq": Goal(3534, 4200), "bf16": Goal(2818, 3000)},
    "c1, top_p": {"gptq": Goal(224, 380), "bf16": Goal(149, 155)},
    "c32, top_p": {"gptq": Goal(4321, 5000), "bf16": Goal(3350, 3400)},
}

# An H100 SXM, and Llama-3.1-8B.
BYTES_S, FLOPS = 3.02e12, 989e12
STEP_BYTES = {"gptq": 4.65e9, "bf16": 15.01e9}
LAYER_FLOPS, HEAD_FLOPS, KEY_FLOPS, KEY_BYTES = 13.96e9, 1.05e9, 524_288, 131_072


def limit(name: str, kind: str) -> float:
    """Prefill at peak arithmetic, then each decode step at the slower of that and memory."""
    load = WORKLOADS[name.partition(",")[0]]
    fresh, own_context = load.prompt - load.shared, load.prompt - load.shared + load.output / 2
    prefill_s = load.clients * fresh * (LAYER_FLOPS + KEY_FLOPS * (load.shared + fresh / 2)) / FLOPS
    reading_s = (
        STEP_BYTES[kind] + KEY_BYTES * (load.shared + load.clients * own_context)
    ) / BYTES_S
    step_s = max(reading_s, load.clients * (LAYER_FLOPS + HEAD_FLOPS) / FLOPS)
    counted = load.prompt if name == "prefill" else load.output
    return load.clients * counted / (prefill_s + (load.output - 1) * step_s)


def table(results: dict[str, Any]) -> str:
    lines = [
        "| Workload | Clients, prompt / output | GPTQ | vLLM | Of the limit | bf16 | vLLM | Of "
        "the limit |",
        "| --- " * 8 + "|",
    ]
    for name, goals in GOALS.items():
        load = WORKLOADS[name.partition(",")[0]]
        cells = [f"`{name}`", f"{load.clients}, {load.prompt} / {load.output}"]
        for kind, goal in goals.items():
            ours = results[kind]["workloads"][name]["tokens_s"]
            cells += [f"**{ours:,.0f}**", f"{goal.peer:,}", f"{ours / limit(name, kind):.0%}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: dict[str, Any]) -> str:
    """Bars as a share of the hardware's limit, so that every workload has the same scale."""
    marks = []
    for left, kind, title in ((110, "gptq", "4-bit GPTQ"), (480, "bf16", "bf16")):
        marks.append(f'<text x="{left}" y="24" font-weight="bold">{title}, tokens a second</text>')
        for row, (name, goals) in enumerate(GOALS.items()):
            top, ours = 38 + 36 * row, results[kind]["workloads"][name]["tokens_s"]
            if kind == "gptq":
                marks.append(f'<text x="100" y="{top + 18}" text-anchor="end">{name}</text>')
            marks.append(f'<rect x="{left}" y="{top}" width="340" height="28" fill="#f0f2f5"/>')
            for y, value, colour in (
                (top, ours, "#0b6bcb"),
                (top + 14, goals[kind].peer, "#9aa4b2"),
            ):
                width = round(340 * value / limit(name, kind))
                marks.append(
                    f'<rect x="{left}" y="{y}" width="{width}" height="14" fill="{colour}"/>'
                )
                marks.append(f'<text x="{left + width + 5}" y="{y + 11}">{value:,.0f}</text>')
    for x, colour, label in (
        (110, "#0b6bcb", "Headrace"),
        (210, "#9aa4b2", "vLLM 0.26.0"),
        (330, "#f0f2f5", "The H100's limit"),
    ):
        marks.append(f'<rect x="{x}" y="405" width="14" height="14" fill="{colour}"/>')
        marks.append(f'<text x="{x + 20}" y="416">{label}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 432" {font}>'
    return "\n".join([opening, '<rect width="840" height="432" fill="white"/>', *marks, "</svg>\n"])


def main() -> None:
    results = json.loads(RESULTS.read_text())
    print(table(results))
    PLOT.write_text(plot(results))


if __name__ == "__main__":
    main()
