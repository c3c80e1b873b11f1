"""A plugin's file imports the modules beside it."""

import importlib
import sys
from pathlib import Path

import pytest

import guidekit
from guidekit.plugin.registry import Registry

PLUGIN = """
import guidekit
{at_the_top}

class Mine(guidekit.Guidance):
    name = "{name}"

    def start(self, run):
        {in_a_hook}
        self.found = {value}

def guidance_methods():
    return [Mine]
"""


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def plugin(folder, at_the_top="", in_a_hook="", value="helper.VALUE"):
    write(f"{folder}/mine.py", PLUGIN.format(name=folder, **locals()))


def found(*folders):
    """What each folder's plugin finds, with all of them loaded before any hook runs."""
    registry = Registry([f"{folder}/mine.py" for folder in folders])
    methods = [registry.create(folder, guidekit.Guidance) for folder in folders]
    for method in methods:
        method.start(None)
    return [method.found for method in methods]


@pytest.mark.parametrize("where", ["at_the_top", "in_a_hook"])
def test_each_folder_has_its_own_helpers_and_an_edit_counts_at_once(where):
    search_path = list(sys.path)
    for folder in "ab":
        plugin(folder, **{where: "import helper"})
        write(f"{folder}/helper.py", "from deeper import VALUE")
        write(f"{folder}/deeper.py", f"VALUE = '{folder}'")
    assert found("a", "b") == ["a", "b"]
    write("a/deeper.py", "VALUE = 'c'")
    assert found("a", "b") == ["c", "b"]
    assert sys.path == search_path
    assert "helper" not in sys.modules


@pytest.mark.parametrize("has_init", [True, False])
def test_a_package_beside_a_plugin_is_imported_in_every_form(has_init):
    imports = "import tools.one; import tools.one as same; from tools import two"
    plugin("a", imports, value="tools.one.VALUE, same.VALUE, two.VALUE")
    write("a/tools/one.py", "VALUE = 1")
    write("a/tools/two.py", "from .one import VALUE as ONE\nVALUE = ONE + 1")
    if has_init:
        write("a/tools/__init__.py")
    assert found("a") == [(1, 1, 2)]


def test_a_folder_of_data_hides_no_library():
    plugin("a", "import torch", value="torch")
    write("a/torch/notes.txt")
    assert found("a") == [sys.modules["torch"]]


def test_a_helper_that_the_program_imported_is_shared_only_with_its_own_folder(monkeypatch):
    for folder in "ab":
        plugin(folder, "import helper")
        write(f"{folder}/helper.py", f"VALUE = '{folder}'")
    monkeypatch.syspath_prepend("a")
    importlib.import_module("helper").VALUE = "set by the program"
    try:
        assert found("a", "b") == ["set by the program", "b"]
    finally:
        del sys.modules["helper"]


def test_a_missing_module_is_named(cli):
    plugin("a", "import helper")
    cli.refuses("No module named 'helper' (mine.py, line 3)", "plugins", "--plugin", "a/mine.py")
