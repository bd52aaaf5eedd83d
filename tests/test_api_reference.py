"""Every public name is documented and is in the API reference, and the docstrings' examples run."""

import doctest
import inspect
import pkgutil
import re
from functools import cached_property

import pytest

from tests.test_manual import ROOT, examples

PAGES = ROOT / "docs" / "api"
LISTED = [
    name for page in PAGES.glob("*.md") for name in re.findall(r"^::: (.*)", page.read_text("utf-8"), re.M)
]
PACKAGES = ["distembed", *(f"distembed.{name}" for name in ("optim", "ops", "planning", "experiment"))]


def public_objects(names):
    """Those objects, and all that is public in them: a module's `__all__`, and the methods of our classes."""
    for name in names:
        if "lightning" in name:
            continue  # slow to import, and Lightning documents the methods
        yield name, (found := pkgutil.resolve_name(name))
        if inspect.ismodule(found):
            yield from public_objects(f"{name}.{member}" for member in getattr(found, "__all__", ()))
        elif inspect.isclass(found):
            for base in (base for base in found.__mro__ if base.__module__.startswith("distembed")):
                for member in vars(base):
                    value = inspect.getattr_static(found, member)
                    is_method = inspect.isroutine(value) or isinstance(value, property | cached_property)
                    if (
                        is_method
                        and not member.startswith("_")
                        and member not in getattr(found, "_fields", ())
                    ):
                        yield f"{name}.{member}", getattr(found, member)


def has_docstring(found):
    """A method may inherit its docstring. A class may not, nor have the one that `dataclass` makes up."""
    if inspect.isclass(found):
        return found.__doc__ and not found.__doc__.startswith(f"{found.__name__}(")
    return inspect.getdoc(found)


def test_every_public_name_has_a_docstring():
    assert [name for name, found in public_objects([*PACKAGES, *LISTED]) if not has_docstring(found)] == []


def test_every_exported_name_is_in_the_reference():
    shown = {id(found) for _, found in public_objects(LISTED)}
    exported = [f"{package}.{name}" for package in PACKAGES for name in pkgutil.resolve_name(package).__all__]
    assert [name for name in exported if id(pkgutil.resolve_name(name)) not in shown] == []


def test_every_public_function_describes_its_arguments_and_has_an_example():
    lacking = []
    for name, found in public_objects(PACKAGES):
        if inspect.isfunction(found) and "." not in found.__qualname__:
            described = re.findall(r"^    \**(\w+):", text := inspect.getdoc(found), re.M)
            lacking += [
                f"{name}: {each}" for each in inspect.signature(found).parameters if each not in described
            ]
            lacking += [] if "Example:" in text else [f"{name}: an example"]
    assert lacking == []


@pytest.mark.slow
def test_the_examples_give_what_they_show(tmp_path, monkeypatch):
    """Each starts from the index page's model, in a folder of its own. A fragment has no `>>>`."""
    (setup,) = examples(PAGES / "index.md")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    docstrings = {inspect.getdoc(found) or "": name for name, found in public_objects(LISTED)}
    for text, name in docstrings.items():
        if re.search(r"^Example:\n +>>>", text, re.M) and "Predictor" not in name:  # which needs a run
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            exec(setup, namespace := {})
            runner.run(doctest.DocTestParser().get_doctest(text, namespace, name, None, 0))
    failed, attempted = runner.summarize()
    assert attempted and not failed
