"""Many skills (LoRA adapters) on one server."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import FIXTURES, Server, lowbeam, until

BASE = FIXTURES / "llama"
LORAS = {"a": FIXTURES.parent / "lora/llama-plain", "b": FIXTURES.parent / "lora/llama-patterns"}
# Long enough to fill pages, which are what requests share.
PROMPT = "The ferry leaves at seven, and reaches the island by eight. " * 6


def ask(server, model):
    options = {"max_tokens": 60, "temperature": 1, "seed": 3, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(model=model, prompt=PROMPT, **options)
    assert reply.model == model
    return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs


@functools.cache
def cold(name):
    """The answer of a fresh server that has at most this one skill."""
    skill = ["--skill", f"{name}={LORAS[name]}"] if name in LORAS else []
    with Server(BASE, "--deterministic", *skill) as server:
        return ask(server, name)


def listed(server):
    return [model.id for model in server.openai.models.list()]


@pytest.fixture
def folder(tmp_path):
    for name, source in LORAS.items():
        shutil.copytree(source, tmp_path / "skills" / name)
    return tmp_path / "skills"


@pytest.fixture
def server(folder):
    skills = [word for name, path in LORAS.items() for word in ("--skill", f"{name}={path}")]
    with Server(BASE, "--deterministic", "--skill-folder", folder, *skills) as server:
        yield server


def test_one_prompt_with_each_skill_equals_a_cold_server(server):
    assert listed(server) == ["llama", "a", "b"]
    assert len({cold(name)[0] for name in listed(server)}) == 3
    for name in ["a", "b", "llama"] * 2:
        assert ask(server, name) == cold(name)
    assert server.metrics()["prefix_cache_hits_total"] > 0
    with pytest.raises(openai.NotFoundError, match="llama, a, b"):
        ask(server, "c")


def test_a_skill_that_is_reloaded_leaves_nothing_of_the_old_one(server, folder):
    server.json("/v1/skills", {"name": "c", "path": "a"})
    assert ask(server, "c") == cold("a")
    shutil.copytree(folder / "b", folder / "a", dirs_exist_ok=True)
    assert ask(server, "c") == cold("a")
    server.json("/v1/skills", {"name": "c", "path": "a"})
    assert ask(server, "c") == cold("b")
    assert server.request("/v1/skills/c", method="DELETE").status == 200
    assert server.request("/v1/skills/c", method="DELETE").status == 404
    assert listed(server) == ["llama", "a", "b"]
    until(lambda: server.metrics()["resident_skills"] == 2)


def test_requests_are_undisturbed_while_a_skill_is_added(server):
    names = ["llama", "a", "b"] * 8
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(ask, server, name) for name in names]
        while not answers[-1].done():
            server.json("/v1/skills", {"name": "c", "path": "a/adapter.gguf"})
    assert [answer.result() for answer in answers] == [cold(name) for name in names]


def test_skills_come_only_from_the_folder(server, folder, tiny):
    shutil.copytree(folder / "a", folder.parent / "outside")
    (folder / "link").symlink_to(folder.parent / "outside")
    (folder / "b/adapter_model.safetensors").unlink()
    (folder / "b/adapter_model.safetensors").symlink_to(folder.parent / "outside/adapter_model.safetensors")
    for path in ["../outside", str(folder.parent / "outside"), "link", "b", "owner/name"]:
        assert "folder of skills" in server.json("/v1/skills", {"name": "c", "path": path}, 404)["error"]["message"]
    shutil.copytree(FIXTURES.parent / "lora/gpt2-plain", folder / "other")
    message = server.json("/v1/skills", {"name": "other"}, 400)["error"]["message"]
    assert "another base" in message and str(folder) not in message
    assert "base model's name" in server.json("/v1/skills", {"name": "llama", "path": "a"}, 400)["error"]["message"]
    assert listed(server) == ["llama", "a", "b"]
    assert "--skill-folder" in tiny.json("/v1/skills", {"name": "a"}, 403)["error"]["message"]
    assert tiny.request("/v1/skills/a", method="DELETE").status == 403


def test_two_skills_cannot_have_one_name():
    result = lowbeam("serve", BASE, "--skill", f"a={LORAS['a']}", "--skill", f"a={LORAS['b']}")
    assert (result.returncode, "one name" in result.stderr) == (2, True)
