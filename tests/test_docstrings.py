"""Every public function, class and method is documented in the layout from which the API reference is made."""

import inspect
import re

import pytest

import simsearch as ss
from simsearch.expr.namespace import SimNamespace

# What a measure's author overrides is described once, on `Measure`. These are the parts that its callers use.
MEASURE_METHODS = {"__call__", "random", "save", "load", "from_state_dict", "state_dict"}


def methods(kind):
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        is_ours = str(getattr(member, "__module__", "")).startswith("simsearch")
        is_public = name in MEASURE_METHODS if issubclass(kind, ss.Measure) else not name.startswith("_")
        if is_ours and (is_public or name == "__call__") and callable(member):
            yield member


def public():
    named = [getattr(ss, name) for name in ss.__all__] + [SimNamespace]
    named = [each for each in named if not (inspect.isclass(each) and issubclass(each, Exception))]
    members = [method for each in named if inspect.isclass(each) for method in methods(each)]
    return {each.__qualname__: each for each in named + members}


PUBLIC = public()


def section(documented, title):
    found = re.search(rf"^{title}:\n((?:(?:    .*)?\n)+)", f"{inspect.getdoc(documented)}\n", re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_is_documented_once(name):
    parameters = [each for each in inspect.signature(PUBLIC[name]).parameters if each != "self" and each[0] != "_"]
    documented = re.findall(r"^    \**(\w+): ", section(PUBLIC[name], "Args"), re.MULTILINE)
    assert sorted(documented) == sorted(parameters)


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_a_result_and_an_example(name):
    documented = PUBLIC[name]
    assert ">>> " in section(documented, "Examples")
    if not inspect.isclass(documented) and inspect.signature(documented).return_annotation not in (None, "None"):
        assert section(documented, "Returns") or section(documented, "Yields")
