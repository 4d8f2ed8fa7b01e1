"""Copies the main speeds into the README, and draws them as docs/speed.svg."""

from pathlib import Path

from .page import ROOT, Table, value


def gather(page: Path) -> list[list[str]]:
    """For each device: its name, the model, and our speed and the peer's at prefill and then at decoding."""

    def cells(table: str, labels: list[str], *columns: int) -> list[str]:
        [row] = [row for row in Table(page, table).rows() if row[: len(labels)] == labels]
        return [row[column] for column in columns]

    small, large, shape = ["Qwen3-0.6B Q4_0"], ["Qwen3-8B Q4_0"], ["`qwen3-8b`", "Q4_0"]
    cuda = cells("prefill", [*shape, "512"], 4, 3) + cells("decode", [*shape, ""], 4, 3)
    return [
        ["2 cores, AVX2", "Qwen3-0.6B", *cells("avx2", small, 1, 2, 4, 5)],
        ["2 cores, AVX-512", "Qwen3-0.6B", *cells("avx512", small, 1, 2, 4, 5)],
        ["16 cores, AMX", "Qwen3-8B", *cells("amx", large, 1, 2, 4, 5)],
        ["H100, CUDA", "Qwen3-8B", *cuda],
        ["H100, Vulkan", "Qwen3-8B", *cells("vulkan", shape, 4, 2, 6, 3)],
    ]


def headline(page: Path) -> None:
    rows = gather(page)
    lines = [[device, model, f"{a} ({b})", f"{c} ({d})"] for device, model, a, b, c, d in rows]
    Table(ROOT / "README.md", "headline").write(lines)
    draw(rows)


def draw(rows: list[list[str]]) -> None:
    # Only this needs it, and a machine that measures may lack it.
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowbeam", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 0.55 * len(rows) + 1), sharey=True, layout="constrained")
    for panel, title, column in zip(panels, ["Prefill", "Decode"], [2, 4], strict=True):
        for name, side, colour in [("lowbeam", 0, "#0072b2"), ("llama.cpp", 1, "#bbbbbb")]:
            texts = [row[column + side] for row in rows]
            peers = [row[column + 1] for row in rows]
            ratios = [value(a) / value(b) for a, b in zip(texts, peers, strict=True)]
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
