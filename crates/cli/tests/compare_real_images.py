"""Compare `lowbeam serve` with transformers on the real SmolVLM-256M: its answers, or its time to the first token.

Usage: compare_real_images.py BINARY answers|speed [ROUNDS]. Both run on two threads. Needs transformers, torchvision,
pillow and psutil, and downloads 500 MB.
"""

import base64
import io
import json
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid

import psutil
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
THREADS = 2


def drawing(size, word, colour, file_format):
    """A file with a disc and a word."""
    image = Image.new("RGB", size, "white")
    side = min(size)
    draw = ImageDraw.Draw(image)
    draw.ellipse([0.1 * side, 0.1 * side, 0.5 * side, 0.5 * side], fill=colour)
    draw.text((0.1 * side, 0.6 * side), word, fill="black", font_size=side // 5)
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


WIDE = drawing((900, 210), "HARBOUR", "red", "PNG")
TALL = drawing((300, 1300), "FERRY", "blue", "WEBP")
PHOTO = drawing((1600, 1200), "ISLAND", "green", "JPEG")


def ask_lowbeam(url, files, question, tokens):
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls] + [{"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
    # With a new salt, nothing comes from a cache.
    data = json.dumps(body | {"model": MODEL, "cache_salt": uuid.uuid4().hex}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", data, {"content-type": "application/json"})
    reply = json.load(urllib.request.urlopen(request))
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"].strip()


def ask_transformers(processor, model, files, question, tokens):
    content = [{"type": "image"} for _ in files] + [{"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
    prompt_tokens = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, prompt_tokens:]
    return prompt_tokens, processor.decode(answer, skip_special_tokens=True).strip()


def compare_answers(programs):
    for files, question in [([WIDE, TALL], "What do the two images show?"), ([PHOTO], "Describe the image.")]:
        found, expected = (ask(files, question, 32) for ask, _ in programs.values())
        print(found)
        assert found == expected, expected


def compare_speed(programs, rounds):
    times = {name: [] for name in programs}
    for _ in range(rounds):
        for name, (ask, process) in programs.items():
            start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
            ask([PHOTO], "Describe the image.", 1)
            times[name].append((time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu_start))
    for name, pairs in times.items():
        seconds, cpu_seconds = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: the first token after {seconds:.1f} s, and {cpu_seconds:.1f} s of CPU time")


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    command = [sys.argv[1], "serve", MODEL, "--port", "0", "--device", "cpu", "--threads", str(THREADS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            programs = {
                "lowbeam": (lambda *args: ask_lowbeam(url, *args), psutil.Process(server.pid)),
                "transformers": (lambda *args: ask_transformers(processor, model, *args), psutil.Process()),
            }
            if sys.argv[2] == "answers":
                compare_answers(programs)
            else:
                compare_speed(programs, int(sys.argv[3]) if len(sys.argv) > 3 else 3)
        finally:
            server.kill()
