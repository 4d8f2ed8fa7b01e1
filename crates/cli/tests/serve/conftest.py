"""The servers that many tests share."""

import pytest
import scripted
from harness import FIXTURES, Server


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=5000, help="the requests in each window of the soak test")


@pytest.fixture(scope="session")
def script_folder(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted", numbered=False))


@pytest.fixture(scope="session")
def script(script_folder):
    """The scripted model, whose template has tools and reasoning."""
    with Server(script_folder, "--context", 2048) as server:
        yield server


@pytest.fixture(scope="session")
def tiny():
    """Random weights that transformers has run, a context of 512, and a plain template. It is greedy by default."""
    with Server(FIXTURES / "qwen3", "--deterministic", "--temperature", 0) as server:
        yield server
