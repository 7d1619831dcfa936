from pathlib import Path

import pytest

from ede_core import InputError, ModelError, read_model
from ede_core.registry import find_adapter, list_installed_adapters
from support.plugins import BumpsAdapter, install_entry_points, make_network

# Adapters are asked in the order of their names, so the broken ones come first.
ADAPTERS = {
    "a-absent": "no_such_module:Adapter",
    "a-fails": "failing_plugin:Adapter",
    "a-incomplete": "fractions:Fraction",
    "a-raises": "raising_plugin:Adapter",
    "bumps": "support.plugins:BumpsAdapter",
}


@pytest.fixture(autouse=True)
def plugins(tmp_path):
    (tmp_path / "failing_plugin.py").write_text("raise OSError('no licence')")
    (tmp_path / "raising_plugin.py").write_text(
        "from support.plugins import BumpsAdapter\n"
        "class Adapter(BumpsAdapter):\n"
        "    def recognises(self, model):\n"
        "        raise RuntimeError('out of order')\n"
    )
    with install_entry_points(tmp_path, {"ede.adapters": ADAPTERS}):
        yield


def test_broken_plugins_do_not_stop_the_others():
    model, _ = make_network()
    assert type(find_adapter(model)) is BumpsAdapter
    assert read_model(model).source == "bumps"


def test_each_plugin_is_listed_with_its_distribution_and_its_problem():
    entries = {entry.name: entry for entry in list_installed_adapters()}
    assert (entries["bumps"].distribution, entries["bumps"].problem) == ("ede-test-plugin 1.2", None)
    for name, cause in {
        "a-absent": "no_such_module",
        "a-fails": "no licence",
        "a-incomplete": "protocol",
    }.items():
        assert entries[name].adapter is None
        assert cause in entries[name].problem


def test_error_for_unrecognised_model_lists_broken_plugins():
    with pytest.raises(ModelError, match=r"builtins\.dict.*bumps.*no_such_module.*out of order"):
        read_model({})


def test_error_for_unrecognised_file_names_it(tmp_path):
    path = Path(tmp_path, "notes.txt")
    path.write_text("not a model")
    with pytest.raises(ModelError, match=r"notes\.txt is not a model"):
        read_model(path)


def test_option_of_another_adapter_is_refused():
    with pytest.raises(InputError, match="'missing' does not apply"):
        read_model(make_network()[0], missing=0)
