"""What one client can learn of another's prompts from the prefix cache."""

import json

import pytest
from harness import CHAT, FIXTURES, Server

SYSTEM = {"role": "system", "content": "You are a careful agent. " * 20}
SECRET = {"role": "user", "content": "My card's number is 4929 1234. " * 10}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def keyed(request, tmp_path_factory):
    """A server with the two API keys `first` and `second`."""
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("# one for each team\r\nfirst\r\n\r\n second \r\n")
    with Server(FIXTURES / request.param, "--api-key-file", keys, "--context", 4096) as server:
        yield server


def token_counts(server, key, messages=(SYSTEM, SECRET), **fields):
    """The tokens of the prompt, and those that were cached."""
    body = {"messages": list(messages), "max_tokens": 1, **fields}
    response = server.request(CHAT, body, {"x-api-key": key})
    assert response.status == 200, response.data
    usage = json.loads(response.data)["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def test_keys_and_salts_share_nothing(keyed):
    scopes = [("first", {}), ("second", {}), ("first", {"cache_salt": "a"}), ("second", {"cache_salt": "a"})]
    assert [token_counts(keyed, key, **fields)[1] for key, fields in scopes] == [0] * 4
    for key, fields in scopes:
        prompt, cached = token_counts(keyed, key, **fields)
        assert cached > prompt - 128
    assert keyed.request("/v1/models", headers={"x-api-key": "third"}).status == 401


@pytest.mark.parametrize("field", ["user", "safety_identifier", "metadata"])
def test_end_users_share_only_the_system_prompt(keyed, field):
    def ask(name, messages=(SYSTEM, SECRET)):
        named = {field: {"user_id": name} if field == "metadata" else name} if name else {}
        return token_counts(keyed, "first", messages, cache_salt=field, **named)

    prompt, _ = ask("one")
    opening, _ = token_counts(keyed, "first", [SYSTEM, {"role": "user", "content": ""}], cache_salt="count")
    for other in ["two", None]:
        assert opening - 128 < ask(other)[1] < opening < prompt - 128
    assert ask("one")[1] > prompt - 128
