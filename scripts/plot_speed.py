#!/usr/bin/env python3
"""Draw the README's table of speeds as docs/speed.svg. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[1]
PAIR = r"([\d,.]+) \(([\d,.]+)\)"
ROW = re.compile(rf"^\| (.+?) \| (.+?) \| {PAIR} \| {PAIR} \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowbeam", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 0.55 * len(rows) + 1), sharey=True, layout="constrained")
    for panel, title, column in zip(panels, ["Prefill", "Decode"], [2, 4], strict=True):
        for name, side, colour in [("lowbeam", 0, "#0072b2"), ("llama.cpp", 1, "#bbbbbb")]:
            texts = [row[column + side] for row in rows]
            peers = [row[column + 1] for row in rows]
            ratios = [float(a.replace(",", "")) / float(b.replace(",", "")) for a, b in zip(texts, peers, strict=True)]
            bars = panel.barh([at + 0.38 * side - 0.19 for at in range(len(rows))], ratios, 0.38, color=colour)
            bars.set_label(name)
            panel.bar_label(bars, texts, padding=3, size=8)
        panel.set(title=f"{title}, tokens a second", xlabel="times the speed of llama.cpp")
        panel.margins(x=0.14)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [f"{device}\n{model}" for device, model, *_ in rows])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
