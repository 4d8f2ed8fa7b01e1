"""Other servers' names, reasoning efforts, continued messages, and the defaults that `serve` takes."""

import json

import pytest
from harness import CHAT, COMPLETIONS, FIXTURES, HELLO, MESSAGES, RESPONSES, Server, lowbeam
from scripted import ANSWER

MODEL = FIXTURES / "qwen3"
# It fails with what it was given, which is how a test sees that on any route.
REVEALING_TEMPLATE = (
    "{{ raise_exception(reasoning_effort ~ ' ' ~ enable_thinking) if messages[0].content == 'Tell' else 'a' }}"
)


def text(server, **body):
    return server.json(COMPLETIONS, {"prompt": "Hello", "temperature": 0} | body)["choices"][0]["text"]


def test_llama_servers_names(tiny):
    assert text(tiny, n_predict=5) == text(tiny, max_tokens=5) != text(tiny)
    assert text(tiny, repeat_penalty=0.2) == text(tiny, repetition_penalty=0.2) != text(tiny)
    assert text(tiny, logit_bias=[[70, 100]]) == text(tiny, logit_bias={"70": 100}) != text(tiny)
    for name in ("max_tokens", "n_predict"):
        endless = {"prompt": [9] * 480, "ignore_eos": True, name: -1}
        assert tiny.json(COMPLETIONS, endless)["usage"]["total_tokens"] > 512


def test_every_effort_reaches_the_template(tmp_path):
    (tmp_path / "template").write_text(REVEALING_TEMPLATE)
    tell = [{"role": "user", "content": "Tell"}]
    with Server(MODEL, "--chat-template", tmp_path / "template") as server:
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
            thinking = {"type": "disabled" if effort == "none" else "adaptive"}
            for path, body in {
                CHAT: {"messages": tell, "reasoning_effort": effort},
                RESPONSES: {"input": tell, "reasoning": {"effort": effort}},
                MESSAGES: {
                    "messages": tell,
                    "max_tokens": 1,
                    "thinking": thinking,
                    "output_config": {"effort": effort},
                },
            }.items():
                assert server.json(path, body, 400)["error"]["message"].endswith(f"{effort} {effort != 'none'}")


def test_a_prefill_is_continued_and_not_repeated(script):
    begun = {"role": "assistant", "content": "It is "}
    rest = ANSWER.removeprefix("It is ")
    message = script.anthropic.messages.create(model="any", max_tokens=50, messages=[*HELLO, begun])
    assert [block.text for block in message.content] == [rest]
    for body in (
        {"messages": [*HELLO, begun], "continue_final_message": True, "add_generation_prompt": False},
        {"messages": [*HELLO, begun | {"prefix": True}]},
    ):
        assert script.json(CHAT, body)["choices"][0]["message"]["content"] == rest
    # At OpenAI, such a message is a finished turn.
    assert script.chat([*HELLO, begun]).choices[0].message.content == ANSWER


def test_the_servers_defaults_give_way_to_a_request(tiny):
    settings = {"temperature": 1.5, "top_k": 50, "seed": 3, "max_tokens": 7, "repetition_penalty": 1.3}
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    system = [{"role": "system", "content": "Be brief."}]
    with Server(MODEL, "--deterministic", "--system", "Be brief.", *flags) as server:

        def same(request, spelled_out):
            """Whether this server answers `request` as one without defaults answers `spelled_out`."""
            return server.json(CHAT, request)["choices"] == tiny.json(CHAT, spelled_out)["choices"]

        assert same({"messages": HELLO}, {"messages": system + HELLO} | settings)
        overriding = {"messages": [{"role": "system", "content": "Be kind."}, *HELLO], "temperature": 0}
        changed = {"max_tokens": 9, "repetition_penalty": 1}
        assert same(overriding | {"max_completion_tokens": 9, "repeat_penalty": 1}, settings | overriding | changed)
        assert server.json(RESPONSES, {"input": "Hello", "ignore_eos": True})["usage"]["output_tokens"] == 7
        assert server.json("/tokenize", {"messages": HELLO}) == tiny.json("/tokenize", {"messages": system + HELLO})


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--top-p", 2], "top"), (["--chat-template", "missing"], "missing"), (["--chat-template", "broken"], "line 1")],
)
def test_a_bad_default_is_refused_at_the_start(flags, words, tmp_path, monkeypatch):
    (tmp_path / "broken").write_text("{% if %}")
    monkeypatch.chdir(tmp_path)
    ended = lowbeam("serve", MODEL, "--port", 0, *flags)
    assert ended.returncode != 0 and words in ended.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_editors_save_it(encoding, tmp_path, tiny):
    source = json.loads((MODEL / "tokenizer_config.json").read_bytes())["chat_template"]
    (tmp_path / "template").write_text(source + "\n", encoding=encoding, newline="\r\n")
    with Server(MODEL, "--chat-template", tmp_path / "template") as server:
        assert server.json("/tokenize", {"messages": HELLO}) == tiny.json("/tokenize", {"messages": HELLO})
