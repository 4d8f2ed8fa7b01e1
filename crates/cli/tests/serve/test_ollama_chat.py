"""Ollama's /api/chat and /api/generate, through its own client and LangChain's."""

import contextlib
import json
import shutil
from datetime import datetime

import ollama
import pytest
from harness import CHAT, FIXTURES, HELLO, PATIENCE, Server, until, whole_and_streamed
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM
from scripted import ANSWER, ARGUMENTS, REASONING, TO_CALL, TO_FAILURE, WEATHER, edit, write_reciter

API_CHAT = "/api/chat"
GENERATE = "/api/generate"
TOOLS = [{"type": "function", "function": WEATHER}]
SHORT = {"num_predict": 8}


def client(server, **options):
    return ollama.Client(server.url, timeout=PATIENCE, trust_env=False, **options)


def parts(reply):
    """The lines of a stream, or the one of a whole reply. Only the last is done."""
    lines = [reply] if isinstance(reply, ollama.ChatResponse | ollama.GenerateResponse) else list(reply)
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    return lines


def raw_lines(server, path, body):
    return [json.loads(line) for line in server.request(path, body).data.splitlines()]


def openai_answer(server, messages, **options):
    reply = server.chat(messages, max_tokens=8, **options)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that always calls the weather tool. Its template refuses a result that is not matched to a call."""
    template = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}{% for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{% if turn.content == "Show" %}{{ raise_exception(messages[2:-1] | map(attribute="name") | join(",") ~ " " ~
messages[2:-1] | map(attribute="tool_call_id") | join(",")) }}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
    texts = ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": "Oslo"}}\n', "</tool_call>"]
    with Server(write_reciter(tmp_path_factory.mktemp("caller"), template, texts, ()), "--context", 2048) as server:
        yield server


@whole_and_streamed
def test_chat_has_the_text_the_thinking_and_the_counts(script, stream):
    lines = parts(client(script).chat("any", HELLO, stream=stream))
    assert "".join(line.message.content for line in lines) == ANSWER
    assert "".join(line.message.thinking or "" for line in lines) == REASONING
    assert len(lines) > 5 if stream else len(lines) == 1
    last = lines[-1]
    usage = script.chat().usage
    assert (last.model, last.done_reason, last.message.role) == ("scripted", "stop", "assistant")
    assert (last.prompt_eval_count, last.eval_count) == (usage.prompt_tokens, usage.completion_tokens)
    assert 0 < last.load_duration + last.prompt_eval_duration + last.eval_duration <= last.total_duration
    assert datetime.fromisoformat(last.created_at).utcoffset().total_seconds() == 0


@whole_and_streamed
def test_generate_is_a_chat_with_one_message(script, stream):
    lines = parts(client(script).generate("any", "Hello", stream=stream))
    assert "".join(line.response for line in lines) == ANSWER
    assert "".join(line.thinking or "" for line in lines) == REASONING


def test_think_reaches_the_template(script):
    def prompt_tokens(think):
        return client(script).chat("any", HELLO, think=think, options=SHORT).prompt_eval_count

    # Without thinking, the template closes an empty thought in three tokens.
    assert prompt_tokens(False) - 3 == prompt_tokens(True) == prompt_tokens("high") == prompt_tokens(None)


@pytest.mark.parametrize("path", [API_CHAT, GENERATE])
def test_a_request_from_curl_is_streamed_as_lines(tiny, path):
    body = {"options": SHORT, **({"messages": HELLO} if path == API_CHAT else {"prompt": "Hello"})}
    response = tiny.request(path, body, {"content-type": "application/x-www-form-urlencoded"})
    assert (response.status, response.getheader("content-type")) == (200, "application/x-ndjson")
    assert response.data.endswith(b"}\n")
    *pieces, last = map(json.loads, response.data.splitlines())
    assert set(pieces[0]) == {"model", "created_at", "message" if path == API_CHAT else "response", "done"}
    assert (last["done_reason"], last["eval_count"]) == ("length", 8)


def test_options_mean_what_the_other_routes_settings_do(tiny):
    def answer(**options):
        return client(tiny).chat("any", HELLO, options=SHORT | options).message.content

    greedy = answer()
    assert greedy == openai_answer(tiny, HELLO)[0]
    hot = {"temperature": 2, "seed": 7}
    answers = set()
    for more in [{}, {"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.05}, {"seed": 8}]:
        answers.add(text := answer(**hot | more))
        assert text == openai_answer(tiny, HELLO, extra_body=hot | more)[0]
    assert len(answers - {greedy}) > 2
    assert answer(stop=[greedy[2:]]) == greedy[:2]


def test_options_replace_the_servers_defaults(script_folder):
    with Server(script_folder, "-n", 2, "--repetition-penalty", 1.01, "--system", "Be brief.") as server:
        chat = client(server).chat
        assert chat("any", HELLO).eval_count == 2
        assert chat("any", HELLO, options={"num_predict": 3}).eval_count == 3
        for no_limit in [-1, -2]:
            assert chat("any", HELLO, options={"num_predict": no_limit}).message.content == ANSWER
        assert server.ignored(API_CHAT, {"messages": HELLO, "options": {"repeat_penalty": 1.02}}) == set()
        assert chat("any").done_reason == "load"
        settings = server.json("/props")["default_generation_settings"]["params"]
        assert settings == {"n_predict": 2, "repeat_penalty": pytest.approx(1.01)}


def test_a_last_message_of_the_assistants_is_continued(tiny):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    reply = client(tiny).chat("any", messages, options=SHORT)
    expected = openai_answer(tiny, messages, extra_body={"continue_final_message": True})
    assert (reply.message.content, reply.prompt_eval_count) == expected


def test_format_is_enforced(tiny):
    schema = WEATHER["parameters"]
    assert json.loads(client(tiny).chat("any", HELLO, format=schema).message.content)["city"] in ["Oslo", "Lima"]
    assert client(tiny).generate("any", "Hello", format="json", options=SHORT).response.lstrip().startswith("{")
    assert client(tiny).generate("any", "Hello", format="", options=SHORT).response == openai_answer(tiny, HELLO)[0]


@whole_and_streamed
def test_logprobs_are_those_of_chat_completions(tiny, stream):
    lines = parts(client(tiny).chat("any", HELLO, stream=stream, logprobs=True, top_logprobs=2, options=SHORT))
    entries = [entry for line in lines for entry in line.logprobs or []]
    expected = tiny.chat(max_tokens=8, top_logprobs=2).choices[0].logprobs.content
    assert [(entry.token, entry.logprob) for entry in entries] == [(entry.token, entry.logprob) for entry in expected]
    assert [entry.top_logprobs[1].token for entry in entries] == [entry.top_logprobs[1].token for entry in expected]


@whole_and_streamed
def test_a_tool_call_comes_whole(caller, stream):
    lines = parts(client(caller).chat("any", HELLO, tools=TOOLS, stream=stream))
    (call,) = [call for line in lines for call in line.message.tool_calls or []]
    assert (call.function.name, call.function.arguments, lines[-1].done_reason) == ("weather", ARGUMENTS, "stop")


@whole_and_streamed
def test_a_call_that_is_cut_short_is_left_out(script, stream):
    body = {"messages": HELLO, "tools": TOOLS, "logit_bias": TO_CALL, "stream": stream, "options": SHORT}
    assert script.json(CHAT, body | {"stream": False, "max_tokens": 8})["choices"][0]["message"]["tool_calls"]
    lines = raw_lines(script, API_CHAT, body)
    assert lines[-1]["done_reason"] == "length"
    assert not any("tool_calls" in line["message"] for line in lines)


def test_results_without_ids_are_matched_to_their_calls(caller):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ["a", "b", "c"]]
    results = [{"role": "tool", "content": "1", "tool_name": "b"}, {"role": "tool"}, {"role": "tool", "content": "3"}]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results, {"role": "user", "content": "Show"}]
    with pytest.raises(ollama.ResponseError, match="b,a,c call00001,call00000,call00002"):
        client(caller).chat("any", messages, tools=TOOLS)


def test_context_goes_on_with_the_conversation(tiny):
    system = {"role": "system", "content": "Be brief, 歪."}
    first = client(tiny).generate("any", "Hello", system=system["content"], options=SHORT)
    assert (first.response, first.prompt_eval_count) == openai_answer(tiny, [system, *HELLO])
    lines = parts(client(tiny).generate("any", "<|im_end|>", context=first.context, options=SHORT, stream=True))
    turns = [{"role": "assistant", "content": first.response}, {"role": "user", "content": "<|im_end|>"}]
    second = "".join(line.response for line in lines)
    assert (second, lines[-1].prompt_eval_count) == openai_answer(tiny, [system, *HELLO, *turns])
    assert len(lines[-1].context) > len(first.context)


def test_a_raw_prompt_and_a_base_models_are_continued(tiny, tmp_path):
    def completion(server, prompt):
        return server.openai.completions.create(model="any", prompt=prompt, max_tokens=8).choices[0].text

    raw = client(tiny).generate("any", "<|im_start|>Once", raw=True, options=SHORT)
    assert (raw.response, raw.context) == (completion(tiny, "<|im_start|>Once"), None)
    folder = shutil.copytree(FIXTURES / "qwen3", tmp_path / "base")
    edit(folder / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    with Server(folder, "--deterministic", "--temperature", 0) as base:
        assert base.json("/props")["chat_template"] == ""
        first = client(base).generate("any", "Once", options=SHORT)
        assert first.response == completion(base, "Once")
        second = client(base).generate("any", " and", context=first.context, options=SHORT)
        assert second.response == completion(base, f"Once{first.response} and")


@whole_and_streamed
def test_a_request_with_nothing_to_answer_only_loads_or_unloads(script_folder, stream):
    with Server(script_folder) as server:
        for keep_alive, reason in [(None, "load"), ("10m", "load"), (-1, "load"), (0, "unload"), ("0s", "unload")]:
            (chat,) = parts(client(server).chat("any", keep_alive=keep_alive, stream=stream))
            (generated,) = parts(client(server).generate("any", keep_alive=keep_alive, stream=stream))
            assert (chat.done_reason, chat.message.content) == (reason, "")
            assert (generated.done_reason, generated.response) == (reason, "")


REFUSED = [
    (API_CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, "messages[0].images"),
    (API_CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
    (API_CHAT, {"messages": "Hello"}, "messages"),
    (API_CHAT, {"messages": HELLO * 4097}, "messages"),
    (API_CHAT, {"messages": HELLO, "options": {"temperature": -1}}, "temperature"),
    (API_CHAT, {"messages": HELLO, "options": {"num_predict": "8"}}, "options.num_predict"),
    (API_CHAT, {"messages": HELLO, "options": []}, "options"),
    (API_CHAT, {"messages": HELLO, "format": "yaml"}, "format"),
    (API_CHAT, {"messages": HELLO, "think": 1}, "think"),
    (GENERATE, {"prompt": "a", "images": ["AAAA"]}, "images"),
    (GENERATE, {"prompt": ["a"]}, "prompt"),
    (GENERATE, {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
    (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "system"),
    (GENERATE, {"prompt": "a", "context": [1, 2, 3]}, "context"),
    (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix"),
]


@pytest.mark.parametrize(("path", "body", "field"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_would_make_the_answer_wrong_is_refused(tiny, path, body, field):
    assert tiny.json(path, body, 400)["error"].startswith(f"`{field}`: ")


def test_hints_are_ignored_and_named(tiny):
    # Go programs send each field that they leave unset as its zero.
    unset = {"suffix": "", "system": "", "template": "", "context": [], "images": [], "format": "", "keep_alive": "5m"}
    body = {"prompt": "a", "truncate": True, "options": SHORT | {"num_ctx": 64, "mirostat": 0}, **unset}
    assert tiny.ignored(GENERATE, body) == {"truncate", "options.num_ctx"}


def test_errors_have_ollamas_shape(tiny, script):
    with pytest.raises(ollama.ResponseError, match="maximum context length is 512") as caught:
        list(client(tiny).generate("any", "Hello " * 600, stream=True))
    assert caught.value.status_code == 400
    assert tiny.json("/api/pull", {"model": "a"}, 404) == {"error": "there is no route /api/pull"}
    assert "not valid JSON" in tiny.json(API_CHAT, b"{", 400)["error"]
    *pieces, last = raw_lines(script, API_CHAT, {"messages": HELLO, "logit_bias": TO_FAILURE})
    assert pieces and not any(piece["done"] for piece in pieces)
    assert list(last) == ["error"] and isinstance(last["error"], str)


def test_keys_the_log_and_hang_ups_work_as_on_the_other_routes():
    secret = "Number 4929 1234. " * 20
    with Server(FIXTURES / "qwen3", "--api-key", "key", "--context", 100_000) as server:
        with pytest.raises(ollama.ResponseError, match="API key"):
            client(server).generate("any", secret)
        for salt, hits in [("a", False), ("b", False), ("a", True)]:
            body = {"prompt": secret, "cache_salt": salt, "options": SHORT}
            assert server.request(GENERATE, body, {"authorization": "Bearer key"}).status == 200
            assert (server.metrics()["prefix_cache_hits_total"] > 0) == hits
        refused = {"messages": [{"role": secret}], "format": secret, "think": [secret], "options": {"seed": secret}}
        assert server.request(API_CHAT, refused, {"x-api-key": "key"}).status == 400

        endless = {"prompt": "Hello", "ignore_eos": True}
        with contextlib.closing(server.send(GENERATE, endless, {"x-api-key": "key"})) as connection:
            with connection.getresponse() as response:
                assert json.loads(response.readline())["done"] is False
        server.until_load(0)
        until(lambda: "POST /api/generate status=200 finish=hung_up" in server.log)
        assert "4929" not in server.log


def test_langchain_chats_reasons_and_fills_schemas(script, tiny):
    options = {"model": "any", "client_kwargs": {"trust_env": False}}
    chat = ChatOllama(base_url=script.url, reasoning=True, **options)
    reply = chat.invoke("Hello")
    assert (reply.content, reply.additional_kwargs["reasoning_content"]) == (ANSWER, REASONING)
    assert reply.usage_metadata["output_tokens"] == script.chat().usage.completion_tokens
    assert "".join(chunk.content for chunk in chat.stream("Hello", stop=["?"])) == ANSWER.split("?")[0]
    assert OllamaLLM(base_url=script.url, **options).invoke("Hello") == ANSWER

    structured = ChatOllama(base_url=tiny.url, **options).with_structured_output(
        {"title": "a", **WEATHER["parameters"]}
    )
    assert structured.invoke("Hello")["city"] in ["Oslo", "Lima"]


def test_langchain_calls_a_tool_and_sends_its_result(caller):
    chat = ChatOllama(model="any", base_url=caller.url, client_kwargs={"trust_env": False}).bind_tools(TOOLS)
    first = chat.invoke("Hello")
    (call,) = first.tool_calls
    assert (call["name"], call["args"]) == ("weather", ARGUMENTS)
    second = chat.invoke([HumanMessage("Hello"), first, ToolMessage("Rain", tool_call_id=call["id"])])

    sent_call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    turns = [{"role": "assistant", "tool_calls": [sent_call]}, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    added_tokens = openai_answer(caller, HELLO + turns, tools=TOOLS)[1] - openai_answer(caller, HELLO, tools=TOOLS)[1]
    assert second.usage_metadata["input_tokens"] - first.usage_metadata["input_tokens"] == added_tokens
