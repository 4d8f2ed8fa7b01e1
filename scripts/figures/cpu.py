"""The CPU's tables. Each function takes the labels that begin a row, and gives the rest of the row."""

import re

from .lab import PREFIX_TEST, Lab, run
from .page import caching, ratio, speed, versus

# The head of the qwen3-0.6b shape, as a profile names it.
HEAD = "linear 151936x1024"


def beside_peer(isa: str, sizes: str, lab: Lab, model: str) -> list[str]:
    def one_round() -> list[float]:
        prefill, decode = lab.on_cpu(lab.model(model), options=f"--cpu-isa {isa} {sizes}")
        peer = [test["avg_ts"] for test in lab.peer("llama-bench", model, f"{sizes} -r 1 -o json")]
        return [prefill["tokens_per_second"], peer[0], decode["tokens_per_second"], peer[1], decode["bus_share"]]

    medians = lab.medians(one_round)
    return [*versus(*medians[:2]), *versus(*medians[2:4]), f"{medians[4]:.0%}"]


def codecs(lab: Lab, codec: str) -> list[str]:
    def speeds(codec: str) -> list[float]:
        options = f"--shape qwen3-0.6b --codec {codec} --cpu-isa avx2 -p 256 -n 64 --profile"
        prefill, decode = lab.on_cpu(options=options)
        [head] = [op["share"] for op in decode["profile"] if op["name"] == HEAD]
        return [prefill["tokens_per_second"], decode["tokens_per_second"], decode["tokens_per_second"] / (1 - head)]

    prefill, decode, layers, *base = lab.medians(lambda: speeds(codec) + speeds("q4tp"))
    return [speed(prefill), ratio(prefill, base[0]), speed(decode), ratio(decode, base[1]), ratio(layers, base[2])]


def start(lab: Lab, model: str, options: str, _weights: str) -> list[str]:
    return lab.time_and_memory("run", lab.model(model), "Hello", "-n", "1", "--device", "cpu", *options.split())


def serving(lab: Lab, model: str) -> list[str]:
    def one_round() -> list[float]:
        [ours] = lab.on_cpu(lab.model(model), options="--serve -b 8 -p 128 -n 128")
        peer = lab.peer("llama-batched-bench", model, "-npp 128 -ntg 128 -npl 8 -c 2048 --output-format jsonl")
        return [ours["total_tokens_per_second"], peer["speed"], ours["decode_tokens_per_second"], peer["speed_tg"]]

    medians = lab.medians(one_round)
    [prefix] = lab.on_cpu(lab.model(model), options=PREFIX_TEST)
    return [*versus(*medians[:2]), *versus(*medians[2:]), *caching(prefix)]


def perplexity(lab: Lab, model: str, options: str) -> list[str]:
    ours = lab.ours("eval", lab.model(model), "--text", lab.text, "--device", "cpu", options=options)["perplexity"]
    if options:
        return [f"{ours:.2f}", ""]
    log = run(lab.llama / "llama-perplexity", "-m", lab.model(model), "-f", lab.text, "-t", lab.threads).stderr
    [peer] = re.findall(r"Final estimate: PPL = ([\d.]+)", log)
    return [f"{ours:.2f}", f"{float(peer):.2f}"]
