"""What real agents and SDKs have sent. `python -m scripts.agents --record` renews the bodies in `recorded`."""

import json
import re
from pathlib import Path

import pytest
from harness import FIXTURES, MESSAGES, Server, events
from scripts.agents import model
from scripts.agents.clients import CLIENTS

HERE = Path(__file__).parent


def with_current_id(body, previous_reply):
    """A recorded body may refer to the stored reply before it, whose id is now another."""
    recorded_id = re.search(r'"(?:previous_message_id|item_reference", "id)": "\w+?_([a-zA-Z0-9]+)', body)
    if not recorded_id:
        return body
    current_id = re.search(r'"id":"(?:resp|msg)_(\w+)"', previous_reply)
    return body.replace(recorded_id[1], current_id[1])


def cached_share(data):
    """The share of the prompt that was cached, from the body of any protocol's reply, streamed or not."""
    objects = events(data) or [json.loads(data)]
    last = [value for value in objects if "usage" in str(value)][-1]
    usage = last.get("response", last)["usage"]
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage["cache_read_input_tokens"]
    prompt = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    return cached / prompt


@pytest.mark.parametrize("name", CLIENTS)
def test_a_recorded_turn_with_a_tool_call(name, tmp_path):
    client = CLIENTS[name]
    requests = json.loads((HERE / f"recorded/{name}.json").read_bytes())
    with Server(model.write(tmp_path / "model", client.tool, client.arguments)) as server:
        reply = ""
        for request in requests:
            body = with_current_id(json.dumps(request["body"]), reply)
            response = server.request(request["route"], body.encode())
            reply = response.data.decode()
            assert response.status == 200, reply
            # The secret is the tool's result, so this request ends the turn.
            if model.SECRET in body:
                break
            if request["body"].get("tools"):
                assert f'"name":"{client.tool}"' in reply and model.ANSWER not in reply
        assert request is requests[-1] and model.ANSWER in reply
        assert cached_share(response.data) >= 0.85


@pytest.mark.parametrize("path", sorted((HERE / "requests").iterdir()), ids=lambda path: path.stem)
def test_a_body_of_a_real_client(path, roomy):
    request = json.loads(path.read_bytes())
    body = request["body"]
    if "prompt" in body:
        body["prompt"] = [[token % 384 for token in prompt] for prompt in body["prompt"]]
    response = roomy.request(request["route"], body | {"n_predict": 2})
    assert response.status == 200 and b'"error":{' not in response.data, response.data


@pytest.fixture(scope="module")
def roomy():
    """Its context holds the prompts of real agents."""
    with Server(FIXTURES / "qwen3", "--context", 16384) as server:
        yield server


@pytest.mark.parametrize("separator", [None, "\n", ""], ids=["a block", "a line", "joined"])
def test_a_billing_header_in_the_system_prompt_does_not_defeat_the_cache(roomy, separator):
    rules = f"{separator!r} " + "Rule one holds. " * 100
    for checksum in ["1a2b3", "4c5d6"]:
        line = f"x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch={checksum};"
        blocks = [{"type": "text", "text": text} for text in (line, rules)]
        system = blocks if separator is None else line + separator + rules
        body = {"max_tokens": 1, "system": system, "messages": [{"role": "user", "content": "Go."}]}
        usage = roomy.json(MESSAGES, body)["usage"]
    assert usage["cache_read_input_tokens"] > 10 * usage["input_tokens"]
    counts = [roomy.json("/v1/messages/count_tokens", body | {"system": text}) for text in (system, rules)]
    assert counts[0] == counts[1]
