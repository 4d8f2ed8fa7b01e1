"""What programs may rely on: the recorded names and signatures, and the example of the docs."""

import dataclasses
import inspect
import re

from conftest import FIXTURES

import lowbeam
from lowbeam._cluster_command import _parser
from lowbeam._distill import command


def signature(function):
    """The signature without its annotations, which Python's versions print differently."""
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(plain))


def describe(name, item):
    """Yields the lines that record one public name: its base classes, its fields and its methods."""
    yield name
    if not inspect.isclass(item):
        return
    if issubclass(item, Exception):
        yield from (f"{name} is {base.__name__}" for base in item.__mro__[1:-1])
    yield from (f"{name}.{field}" for field in getattr(item, "__annotations__", {}) if not field.startswith("_"))
    for member, value in vars(item).items():
        is_special = member.startswith("__") and inspect.isfunction(value) and not dataclasses.is_dataclass(item)
        if (is_special and "annotate" not in member) or not member.startswith("_"):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def test_the_names_are_those_recorded():
    found = {line for name in lowbeam.__all__ for line in describe(name, getattr(lowbeam, name))}
    for parser in [_parser(), command.parser()]:
        options = [option for action in parser._actions if action.dest != "help" for option in action.option_strings]
        found |= {f"{parser.prog} {option}" for option in options}
    recorded = set((FIXTURES.parent / "released/python.txt").read_text(encoding="utf-8").splitlines())
    assert not recorded - found, "these are gone, which breaks programs"
    assert not found - recorded, "add these to tests/released/python.txt"


def test_the_example_of_the_docs(capsys):
    page = (FIXTURES.parents[1] / "docs/python.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", (FIXTURES / "hf/qwen3").as_posix()), {})
    assert re.search(r'"(Paris|Rome)"[^(]*\(\d+, 384\)\n$', capsys.readouterr().out)


def test_distill_says_which_extra_it_needs(monkeypatch, capfd):
    monkeypatch.setattr(command.importlib.util, "find_spec", lambda _: None)
    assert command.main(["small.cmf", "--teacher", "original", "-o", "better.cmf"]) == 1
    assert "`train` extra" in capfd.readouterr().err
    # This is what the binary runs.
    assert lowbeam._native.main(["lowbeam", "distill", "--help"]) == 1
    assert "pip install '.[train]'" in capfd.readouterr().err
