#!/usr/bin/env python3
"""Draw the record of compare_quality.py: the KL divergence of each file against its size. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# By the start of a file's name: its label, colour and marker. The first match counts.
SERIES = [
    ("lowbeam q4tp, no data", "lowbeam, no data", "#0072b2", "x"),
    ("lowbeam", "lowbeam, calibrated", "#0072b2", "o"),
    ("llama.cpp", "llama.cpp, with an importance matrix", "#d55e00", "s"),
    ("cortiq", "cortiq", "#009e73", "^"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, nargs="?", default=Path("docs/quality.json"))
    args = parser.parse_args()
    record = json.loads(args.record.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowbeam", "font.size": 9})
    figure, panels = plt.subplots(1, len(record), figsize=(10, 4.6), sharey=True, squeeze=False, layout="constrained")
    marks = {}
    for panel, (model, files) in zip(panels[0], record.items(), strict=True):
        for name, file in files.items():
            _, label, colour, marker = next(series for series in SERIES if name.startswith(series[0]))
            point, text = (file["bytes"] / 1e6, file["kl"]), name.split(" ", 1)[1].removesuffix(", no data")
            marks[label] = panel.scatter(*point, color=colour, marker=marker, s=24)
            if "dual-svid" in name:
                # These lie too close for a label each.
                text = "blr, dual-svid" if "blr 2" in name else ""
            left = name.endswith("IQ4_XS")
            style = {"textcoords": "offset points", "ha": "right" if left else "left", "color": colour, "size": 7}
            panel.annotate("--size" if text.startswith("size") else text, point, (-5 if left else 5, -2), **style)
        panel.set(title=model, xlabel="file size, MB", yscale="log")
        panel.margins(x=0.22)
        panel.grid(alpha=0.25)
    panels[0][0].set_ylabel("KL divergence from the original, nats (lower is better)")
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(args.record.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
