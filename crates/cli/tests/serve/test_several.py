"""Several models behind one port: finding them, and their turns in memory."""

import contextlib
import json
import random
import shutil
import signal
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
import scripted
from harness import COMPLETIONS, FIXTURES, HELLO, PATIENCE, Server, events, lowbeam, until

NAMES = ["alder", "birch", "cedar"]
WIDE_FFN = 8192
# Each of the three has 25 MB of weights, and needs 31 MB in all. So two fit this cap, and three do not.
CAP = 70_000_000
SMALL = ["--deterministic", "--context", 128, "--sequences", 4, "--chunk", 16]
# As a stream, this fills the socket's buffers long before it ends.
LONG = {"model": "alder", "prompt": [5], "max_tokens": 10**9, "ignore_eos": True, "n": 128, "logprobs": 20}
NEEDS_PROC = pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory from /proc")


def write_model(folder, seed):
    """The fixture's Qwen3 with a wide feed-forward layer and other weights, so that its memory shows in a process's."""
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "qwen3" / name, folder)
    config = json.loads((folder / "config.json").read_text())
    scripted.edit(folder / "config.json", lambda config: config.update(intermediate_size=WIDE_FFN))
    source = (FIXTURES / "qwen3/model.safetensors").read_bytes()
    (header_bytes,) = struct.unpack("<Q", source[:8])
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, entry in json.loads(source[8 : 8 + header_bytes]).items():
        if "shape" in entry:
            shape = [WIDE_FFN if size == config["intermediate_size"] else size for size in entry["shape"]]
            scale = shape[-1] ** -0.5 if len(shape) > 1 else 1
            tensors[name] = (generator.standard_normal(shape) * scale).astype("<f4")
    scripted.save_safetensors(folder / "model.safetensors", tensors)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    return [write_model(folder / name, seed) for seed, name in enumerate(NAMES)]


def ask(server, model, prompt=0, stream=False):
    """The tokens and the exact log-probabilities of an answer."""
    body = {"model": model, "prompt": f"Ferry {prompt}", "seed": prompt, "stream": stream}
    response = server.request(
        COMPLETIONS, body | {"max_tokens": 6, "temperature": 1, "logprobs": 0, "ignore_eos": True}
    )
    assert response.status == 200, response.data
    parts = events(response.data) if stream else [json.loads(response.data)]
    choices = [choice for part in parts for choice in part["choices"]]
    logprobs = [logprob for choice in choices if choice["logprobs"] for logprob in choice["logprobs"]["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), logprobs


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.json("/v1/models")["data"]}


def loaded(server):
    return {name for name, state in states(server).items() if state == "loaded"}


def anonymous_bytes(server):
    """The memory of the process that no file backs."""
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))


@NEEDS_PROC
def test_three_models_that_exceed_the_cap_serve_500_interleaved_requests(models):
    prompts = range(5)
    solo = {}
    for name, folder in zip(NAMES, models, strict=True):
        with Server(folder, *SMALL) as server:
            solo |= {(name, prompt): ask(server, name, prompt) for prompt in prompts}
    assert len({tuple(logprobs) for _, logprobs in solo.values()}) == len(solo)

    rng = random.Random(1)
    requests = [(rng.choice(NAMES), rng.choice(prompts), rng.random() < 0.5) for _ in range(500)]
    with Server(*models, *SMALL, "--max-memory", CAP) as server:
        at_start = anonymous_bytes(server)
        samples = []
        is_done = threading.Event()

        def watch():
            while not is_done.wait(0.02):
                reserved = [model["size"] for model in server.json("/api/ps")["models"]]
                samples.append((len(reserved), sum(reserved), anonymous_bytes(server) - at_start))

        with ThreadPoolExecutor(17) as pool:
            watcher = pool.submit(watch)
            try:
                answers = list(pool.map(lambda request: ask(server, *request), requests))
            finally:
                is_done.set()
            watcher.result()
        assert answers == [solo[name, prompt] for name, prompt, _ in requests]
        most_models, most_reserved, most_used = map(max, zip(*samples, strict=True))
        assert most_models == 2
        assert most_reserved <= CAP
        assert CAP / 2 < most_used <= CAP
        # Requests that wait for one model share its load.
        assert 3 < server.log.count("INFO loaded") < len(requests) / 3

        for name in NAMES:
            server.json("/models/unload", {"model": name})
        until(lambda: server.log.count("INFO unloaded") == server.log.count("INFO loaded"))
        assert anonymous_bytes(server) - at_start < CAP / 5


def test_a_model_loads_at_its_first_request_and_the_least_recently_used_goes(models):
    with Server(*models, *SMALL, "--max-memory", CAP) as server:
        assert states(server) == dict.fromkeys(NAMES, "unloaded")
        assert server.openai.models.retrieve("birch").max_model_len is None
        for name in ["alder", "birch", "alder", "cedar"]:
            ask(server, name)
        assert loaded(server) == {"alder", "cedar"}
        assert server.json("/models/load", {"model": "birch"})["max_model_len"] == 128
        assert loaded(server) == {"birch", "cedar"}

        metrics = server.request("/metrics").data.decode()
        assert 'lowbeam:model_loads_total{model_name="birch"} 2' in metrics
        assert 'lowbeam:model_loaded{model_name="alder"} 0' in metrics
        assert 'vllm:generation_tokens_total{model_name="cedar"} 6' in metrics
        assert metrics.count("# TYPE vllm:generation_tokens_total") == 1


def test_a_model_is_never_unloaded_under_a_request_and_none_starves(models):
    options = [*SMALL, "--max-memory", CAP // 2, "--keep-alive", 0]
    with Server(*models, *options) as server, ThreadPoolExecutor() as pool:
        with contextlib.closing(server.send(COMPLETIONS, LONG | {"stream": True})) as connection:
            until(lambda: loaded(server) == {"alder"})
            other = pool.submit(ask, server, "birch")
            until(lambda: states(server)["birch"] == "loading")
            until(
                lambda: 'requests_waiting_for_model{model_name="birch"} 1' in server.request("/metrics").data.decode()
            )
            server.json("/models/unload", {"model": "alder"})
            assert loaded(server) == {"alder"}
            assert not other.done()
            connection.close()
        assert len(other.result()[1]) == 6
        until(lambda: not loaded(server))


def test_an_idle_model_unloads_and_keep_alive_changes_when(models):
    with Server(*models, *SMALL, "--keep-alive", "50ms") as server:
        client = ollama.Client(server.url, timeout=PATIENCE)
        assert client.generate("alder", keep_alive=-1).done_reason == "load"
        client.generate("birch:latest", "Hello", raw=True, keep_alive="1h", options={"num_predict": 1})
        ask(server, "cedar")
        until(lambda: loaded(server) == {"alder", "birch"})
        alder, birch = client.ps().models
        assert alder.expires_at > datetime.now(UTC) + timedelta(days=36500)
        assert timedelta(minutes=55) < birch.expires_at - datetime.now(UTC) <= timedelta(hours=1)
        assert (birch.model, birch.context_length, birch.size_vram) == ("birch", 128, 0)

        table = lowbeam("ps", "--url", server.url).stdout.splitlines()
        assert [line.split()[0] for line in table] == ["model", "alder", "birch"]
        assert table[1].endswith("never by itself") and " cpu " in table[2]

        # To unload a model that is not loaded does not load it.
        for name in NAMES:
            assert client.chat(name, keep_alive=0).done_reason == "unload"
        until(lambda: not loaded(server))
        assert server.log.count("INFO loaded") == 3
        assert "no model is loaded" in lowbeam("ps", "--url", server.url).stderr
        assert "give seconds" in server.json("/api/generate", {"model": "alder", "keep_alive": "soon"}, 400)["error"]


def test_a_request_names_only_what_is_served(models):
    # The hub is a socket of this test's, at which nobody must knock.
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with Server(*models[:2], *SMALL, env=env) as server:
            for name in ["cedar", "owner/model", str(models[0]), str(models[2]), "../cedar", "ollama:qwen3.5"]:
                with pytest.raises(openai.NotFoundError, match="this server has alder, birch, and no model"):
                    server.openai.chat.completions.create(model=name, messages=HELLO)
                assert server.json("/api/show", {"model": name}, 404)["error"].startswith("this server has")
            assert "--default-model" in server.json(COMPLETIONS, {"prompt": "Hello"}, 400)["error"]["message"]
            assert server.json(COMPLETIONS, {"prompt": "Hello", "model": 5}, 400)["error"]["param"] == "model"
            assert server.json("/v1/skills", {"name": "law"}, 403)["error"]["code"] == "skill_routes_off"
            assert not loaded(server)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_model_that_cannot_load_harms_no_other(models, tmp_path):
    lost = shutil.copytree(models[1], tmp_path / "lost")
    with Server(FIXTURES / "qwen3", models[0], lost, *SMALL, "--max-memory", "20MB") as server:
        ask(server, "qwen3")
        (lost / "model.safetensors").rename(tmp_path / "aside")
        for name, cause in [("alder", "--max-memory"), ("lost", "safetensors")]:
            error = server.json(COMPLETIONS, {"model": name, "prompt": "Hello"}, 500)["error"]
            assert error["code"] == "model_load_failed"
            assert cause in error["message"] and str(tmp_path) not in error["message"]
        assert loaded(server) == {"qwen3"}


def test_a_stored_response_outlives_its_model():
    with Server(FIXTURES / "qwen3", FIXTURES / "llama", "--keep-alive", 0) as server:
        first = server.openai.responses.create(model="qwen3", input="Hello", max_output_tokens=16)
        until(lambda: not loaded(server))
        assert server.openai.responses.retrieve(first.id) == first
        second = server.openai.responses.create(
            model="llama", input="More", previous_response_id=first.id, max_output_tokens=16
        )
        assert second.model == "llama" and second.usage.input_tokens > first.usage.input_tokens
        assert server.anthropic.messages.count_tokens(model="qwen3", messages=HELLO).input_tokens > 0


def add_to_hub_cache(cache, name, source):
    repository = cache / ("models--" + name.replace("/", "--"))
    shutil.copytree(source, repository / "snapshots" / ("a" * 40))
    for folder in ("refs", "trees"):
        (repository / folder).mkdir()
    (repository / "refs/main").write_text("a" * 40)
    files = {path.name: {} for path in source.iterdir()}
    (repository / "trees" / f"{'a' * 40}.json").write_text(json.dumps({"files": files}))
    return repository


def test_with_no_model_it_serves_what_is_downloaded(tmp_path):
    add_to_hub_cache(tmp_path, "owner/small", FIXTURES / "qwen3")
    broken = add_to_hub_cache(tmp_path, "owner/encoder", FIXTURES / "qwen3")
    bert = {"model_type": "bert", "architectures": ["BertModel"]}
    scripted.edit(next(broken.glob("snapshots/*/config.json")), lambda config: config.update(bert))
    env = {"HF_HUB_CACHE": str(tmp_path), "OLLAMA_MODELS": str(FIXTURES.parent / "ollama")}
    with Server("--context", 100_000, env=env) as server:
        assert "not serving owner/encoder" in server.log
        client = ollama.Client(server.url, timeout=PATIENCE)
        listed = {model.model: model for model in client.list().models}
        assert {"owner/small", "ollama:gemma3:tiny", "ollama:qwen3.5:latest"} <= set(listed)
        assert "owner/encoder" not in listed
        details = listed["owner/small"].details
        assert (details.format, details.family, details.quantization_level) == ("safetensors", "qwen3", "BF16")

        # A context for all models only shortens a model's own.
        shown = client.show("hf.co/owner/small")
        assert shown.modelinfo["qwen3.context_length"] == 512
        assert shown.capabilities == ["completion", "tools"]
        assert not loaded(server)
        assert client.chat("qwen3.5", HELLO, options={"num_predict": 2}).eval_count == 2

        # The server follows the cache.
        later = add_to_hub_cache(tmp_path, "owner/later", FIXTURES / "llama")
        ask(server, "owner/later")
        shutil.rmtree(later)
        assert "owner/later" not in states(server)
        until(lambda: 'unloaded "owner/later"' in server.log)
        server.json(COMPLETIONS, {"model": "owner/later", "prompt": "Hello"}, 404)


def test_a_single_model_answers_ollamas_questions_and_stays_loaded(script):
    client = ollama.Client(script.url, timeout=PATIENCE)
    (model,) = client.list().models
    assert client.show(model.model).capabilities == ["completion", "tools", "thinking"]
    assert script.json("/api/version")["lowbeam"] in lowbeam("--version").stdout
    assert script.ignored("/api/generate", {"model": "any", "keep_alive": 0}) == {"keep_alive"}
    assert script.json("/models/unload", {}, 400)["error"]["code"] == "model_is_pinned"
    assert [(loaded.model, loaded.context_length) for loaded in client.ps().models] == [(model.model, 2048)]


def test_ps_says_why_it_has_no_list():
    with Server(FIXTURES / "qwen3", "--api-key", "secret") as server:
        assert "set LOWBEAM_API_KEY" in lowbeam("ps", "--url", server.url).stderr
        listed = lowbeam("ps", "--json", "--url", f"127.0.0.1:{server.port}/v1", env={"LOWBEAM_API_KEY": "secret"})
        assert [model["name"] for model in json.loads(listed.stdout)["models"]] == ["qwen3"]
    gone = lowbeam("ps", "--url", server.url)
    assert gone.returncode == 1 and "start one with `lowbeam serve`" in gone.stderr


@NEEDS_PROC
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_ending_the_server_in_mid_load_leaves_nothing_behind(models, tmp_path, stop):
    def files():
        return {path: path.stat().st_mtime_ns for path in [*tmp_path.rglob("*"), *models[0].parent.rglob("*")]}

    env = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME"], str(tmp_path))
    before = files()
    # Quantising makes the load take long enough to be caught in.
    with Server(*models, *SMALL, "--codec", "q4tp", "--drain", 0, env=env) as server:
        with contextlib.closing(server.send(COMPLETIONS, LONG)) as connection:
            until(lambda: states(server)["alder"] != "unloaded")
            tasks = Path(f"/proc/{server.process.pid}/task")
            assert not any(path.read_text() for path in tasks.glob(f"{server.process.pid}/children"))
            server.process.send_signal(stop)
            assert server.process.wait(PATIENCE) == (0 if stop == signal.SIGTERM else -signal.SIGKILL)
            if stop == signal.SIGTERM:
                assert connection.getresponse().status == 503
    assert files() == before
    socket.create_server(("127.0.0.1", server.port)).close()
