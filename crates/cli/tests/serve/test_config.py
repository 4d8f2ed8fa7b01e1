"""The TOML file of `serve --config`."""

import gzip
import json
import re
import shutil

import pytest
from harness import COMPLETIONS, FIXTURES, HELLO, ROOT, Server, lowbeam

CONFIG = """\
# For the server, and for each model that does not say otherwise.
api_key_file = "keys.txt"
default-model = "chat"
temperature = 0
max-tokens = 3
context = 256
deterministic = true

[models.chat]
model = "weights/qwen3"
aliases = ["gpt-4o", "claude"]
max-tokens = 5
stop = ["-x", "a,b"]

[models."llama3.2"]
model = "weights/llama"
context = 128
skill = ["law=adapter"]
system = "--be brief"

[models.skilled]
model = "~/skilled.cmf"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config") / "my models é"
    for name in ("qwen3", "llama"):
        shutil.copytree(FIXTURES / name, folder / "weights" / name)
    shutil.copytree(FIXTURES.parent / "lora/llama-plain", folder / "adapter")
    (folder.parent / "skilled.cmf").write_bytes(
        gzip.decompress((ROOT / "tests/released/0.1/skilled.cmf.gz").read_bytes())
    )
    (folder / "keys.txt").write_text("secret\n")
    return folder


def complete(server, model):
    body = {"model": model, "prompt": "The ferry", "logprobs": 0, "ignore_eos": True}
    response = server.request(COMPLETIONS, body, {"authorization": "Bearer secret"})
    return json.loads(response.data)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_models_their_names_and_options(folder, encoding, newline):
    (folder / "lowbeam.toml").write_text(CONFIG, encoding=encoding, newline=newline)
    # The command line overrides the top of the file, and a model's own table overrides both.
    arguments = [FIXTURES / "gemma3", "--config", folder / "lowbeam.toml", "--max-tokens", 4]
    with Server(*arguments, key="secret", env={"HOME": str(folder.parent)}) as server:
        assert server.request(COMPLETIONS, {"prompt": "Hello"}).status == 401
        parents = {model.id: model.parent for model in server.openai.models.list()}
        bases = dict.fromkeys(["gemma3", "chat", "gpt-4o", "claude", "llama3.2", "skilled"])
        assert parents == bases | {"law": "llama3.2", "skilled:law": "skilled"}

        replies = {name: complete(server, name) for name in [*parents, ""]}
        tokens = {name: reply["usage"]["completion_tokens"] for name, reply in replies.items()}
        assert tokens == dict.fromkeys(replies, 4) | dict.fromkeys(["chat", "gpt-4o", "claude", ""], 5)
        assert [replies[name]["model"] for name in ("gpt-4o", "law", "")] == ["gpt-4o", "law", "chat"]
        logprobs = {name: reply["choices"][0]["logprobs"]["token_logprobs"] for name, reply in replies.items()}
        assert logprobs["gpt-4o"] == logprobs["chat"]
        assert logprobs["law"] != logprobs["llama3.2"] and logprobs["skilled:law"] != logprobs["skilled"]
        assert [server.openai.models.retrieve(name).max_model_len for name in ("chat", "law")] == [256, 128]

        def prompt_tokens(messages):
            return server.openai.chat.completions.create(model="llama3.2", messages=messages).usage.prompt_tokens

        assert prompt_tokens(HELLO) == prompt_tokens([{"role": "system", "content": "--be brief"}, *HELLO])
        assert complete(server, "weights/qwen3")["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "the file is empty"),
        ("port = ", "line 1 is not valid TOML"),
        ('\n[models.a]\nmodel = "C:\\Users\\me"', "line 3 is not valid TOML.*single quotes"),
        ("temprature = 1", "`temprature` is not an option; did you mean `temperature`"),
        ("port = 70000", "invalid value '70000' for '--port"),
        ("deterministic = 1", "must be true or false"),
        ("top-k = 1\ntop_k = 2", "given twice"),
        ('keep-alive = "soon"', "give seconds"),
        ('model = "x"', "belongs in a table"),
        ('[[models]]\nmodel = "x"', "a table for each model"),
        ('skill = "a=adapter"', "move it to that model's table"),
        ("[models.a]\nport = 1", r'\[models."a"\]: `port` is for the whole server'),
        ('[models.llama3.2]\nmodel = "weights/llama"', "put the name in quotes"),
        ('[models.a]\nmodel = "nothing.gguf"', "model a: nothing.gguf: no such file"),
        ('[models.a]\nmodel = "adapter"', "model a: .*--skill"),
        ('[models.a]\nmodel = "weights/llama"\ncache-bits = 5', "must be 8 or 16"),
        ('[models.a]\nmodel = "weights/llama"\ntop-p = 7', "model a: .*top.p"),
        ('[models.a]\nmodel = "weights/llama"\n[models.b]\nmodel = "weights/qwen3"\naliases = "a"', "are called a"),
        ('default-model = "b"\n[models.a]\nmodel = "weights/llama"', "b is not served; choose among: a"),
    ],
)
def test_a_mistake_is_named_before_the_server_starts(folder, text, cause):
    (folder / "bad.toml").write_text(text)
    result = lowbeam("serve", "--config", folder / "bad.toml", "--port", 0, "--device", "cpu")
    assert result.returncode in (1, 2)
    assert re.search(cause, result.stderr), result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--name", "x"], "are for one model"), (["--skill-folder", "."], "needs a lone model"), ([], "are called llama")],
)
def test_options_that_suit_only_one_model_are_refused_with_several(folder, options, cause):
    assert cause in lowbeam("serve", FIXTURES / "llama", folder / "weights/llama", "--port", 0, *options).stderr


def test_the_manuals_file_is_valid(tmp_path):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    example = re.sub(r'(?m)^model = ".*"', f"model = '{FIXTURES / 'llama'}'", example)
    shutil.copytree(FIXTURES.parent / "lora/llama-plain", tmp_path / "adapters/law")
    (tmp_path / "lowbeam.toml").write_text(example)
    with Server("--config", tmp_path / "lowbeam.toml") as server:
        assert {model.id for model in server.openai.models.list()} == {"chat", "gpt-4o", "coder", "law"}
