"""The servers and the browser that many tests share."""

import shutil

import pytest
import scripted
from harness import FIXTURES, Server, skip_unless_ci
from playwright.sync_api import expect, sync_playwright

# Besides its own files, the chat page may ask for only these.
PAGE_PATHS = ["", "v1/models", "v1/chat/completions", "models/load", "tokenize", "render"]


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


@pytest.fixture(scope="module")
def browser():
    """It lasts only for a module, since Playwright's event loop would get in the way of other tests' `asyncio.run`."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        skip_unless_ci("the chat page needs Chromium on the PATH")
    expect.set_options(timeout=20 * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new profile. It must raise nothing, keep to its policy, and ask only for its own."""
    contexts = []
    faults = []

    def open_page(server, before_scripts="", **options):
        def check_request(request):
            path = request.url.removeprefix(f"{server.url}/")
            if path not in PAGE_PATHS and not path.startswith("page/"):
                faults.append(request.url)

        def check_console(message):
            if "Security Policy" in message.text:
                faults.append(message.text)

        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        contexts.append(context)
        context.on("request", check_request)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", check_console)
        page = context.new_page()
        page.add_init_script(before_scripts)
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
