"""The reference pages cover the public surface, and their examples are valid."""

import re
from pathlib import Path
from pkgutil import iter_modules
from typing import get_args

import pytest
import typer

from autoscaler_adapter.cli import app
from autoscaler_adapter.config import Settings, load
from autoscaler_adapter.config.sections import PoolSection, Sections
from autoscaler_adapter.drivers import backends
from autoscaler_adapter.drivers.registry import settings_model

DOCS = Path(__file__).parents[2] / "docs"
CONFIG = (DOCS / "config.md").read_text()
COMMANDS = (DOCS / "commands.md").read_text()
SAMPLES = [
    pytest.param(sample, id=page.name)
    for page in sorted([*DOCS.rglob("*.md"), DOCS.with_name("README.md")])
    for sample in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    if re.search("^cluster:", sample, re.MULTILINE)
]
PROGRAM = typer.main.get_command(app)


def sections_in(annotation):
    if arguments := get_args(annotation):
        return [section for argument in arguments for section in sections_in(argument)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, Settings) else []


def keys_of(model, prefix=""):
    for field in model.model_fields.values():
        match sections_in(field.annotation):
            case [section] if section is not PoolSection:
                yield from keys_of(section, f"{prefix}{field.alias}.")
            case _:
                yield prefix + field.alias


def test_every_config_key_is_documented():
    keys = [*keys_of(Sections), *keys_of(PoolSection)]
    assert {"grpc.tls.clientCA", "node.taints.effect"} <= set(keys)
    assert [key for key in keys if f"`{key}`" not in CONFIG] == []


@pytest.mark.parametrize("kind", [module.name for module in iter_modules(backends.__path__)])
def test_every_driver_has_a_page_with_its_keys_and_a_config(kind):
    page = (DOCS / "drivers" / f"{kind}.md").read_text()
    rows = "".join(re.findall(r"^\| `[^|]+", page, re.MULTILINE))
    assert [key for key in keys_of(settings_model(kind)) if f"`{key}`" not in rows] == []
    assert f"type: {kind}" in page
    assert f"({kind}.md)" in (DOCS / "drivers" / "README.md").read_text()


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_example_config_is_valid(sample, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", sample):
        monkeypatch.setenv(name, "mongodb://db.example/" if "MONGO" in name else "dummy-value")
    (tmp_path / "referenced").write_text("dummy-value")
    path = tmp_path / "adapter.yaml"
    path.write_text(re.sub(r"\$\{file:[^}]+", "${file:referenced", sample))
    assert load(path, driver_model=settings_model).specs


def test_every_command_has_a_section_and_no_other_does():
    assert sorted(re.findall(r"^## `(\S+)`", COMMANDS, re.MULTILINE)) == sorted(PROGRAM.commands)


def test_every_flag_is_documented():
    parameters = [p for command in (PROGRAM, *PROGRAM.commands.values()) for p in command.params]
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("-")}
    assert {"--repair", "--version"} <= flags
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", COMMANDS)] == []


def test_every_test_that_the_docs_name_exists():
    code = "".join(path.read_text() for path in DOCS.with_name("tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", "".join(path.read_text() for path in DOCS.rglob("*.md")))
    assert len(named) > 8
    assert [name for name in named if f"def {name}(" not in code] == []
