"""Time per step on one device, against hand-written loops and other trainers."""

import argparse
from dataclasses import replace
from html import escape
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.harness import DEVICE, Contender, compare
from benchmarks.loops import lockstep, textbook, tuned
from benchmarks.peers import PEERS


def with_settings(contender: Contender, **changes: bool) -> Contender:
    return lambda workload, task, tick: contender(replace(workload, **changes), task, tick)


def bar_chart(groups: dict[str, dict[str, float]]) -> str:
    shapes, y = [], 8
    for title, ratios in groups.items():
        shapes.append(f'<text x="8" y="{(y := y + 22)}" font-weight="bold">{escape(title)}</text>')
        for name, ratio in sorted(ratios.items(), key=lambda item: item[1]):
            colour, y = "#2563eb" if name.startswith("Lockstep") else "#b6bdca", y + 20
            shapes.append(f'<text x="170" y="{y}" text-anchor="end">{escape(name)}</text>')
            shapes.append(f'<rect x="178" y="{y - 12}" width="{200 * ratio:.0f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{184 + 200 * ratio:.0f}" y="{y}">{ratio:.2f}</text>')
        y += 8
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y + 8}" style="font: 13px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="where to write the MLP's ratios as an SVG")
    options = parser.parse_args()
    everyone = {"Textbook loop": textbook, "Hand-tuned loop": tuned, "Lockstep": lockstep, **PEERS}
    workloads = {
        "MLP from a TensorDataset": harness.mlp(steps=300),
        "MLP from a Python Dataset": harness.mlp(harness.PythonDataset, steps=300),
    }
    ratios = {title: compare(title, workload, everyone, options.rounds) for title, workload in workloads.items()}
    if options.chart:
        options.chart.write_text(
            bar_chart({f"{title}: time per step over the textbook loop's": each for title, each in ratios.items()})
        )

    gpt, pair = harness.small_gpt(steps=10), {"Hand-tuned loop": tuned, "Lockstep": lockstep}
    field = {"Textbook loop": textbook, "Lockstep": lockstep, **PEERS}
    if DEVICE.type == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        field["Lockstep, bf16"] = with_settings(lockstep, bf16=True)
    compare("The bundled GPT", gpt, field, 3)
    compare("The bundled GPT, against the hand-tuned loop", gpt, pair, 2 * options.rounds)


if __name__ == "__main__":
    main()
