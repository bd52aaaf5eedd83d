"""`distembed.experiment` uses the library as any program would: by the names in the API reference."""

import ast
import re
from importlib import import_module
from pathlib import Path

import distembed as de

ROOT = Path(__file__).parents[2]


def public_names():
    pages = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    names = {"distembed", "distembed.__version__", *re.findall(r"(?m)^::: (\S+)", pages)}
    for name in list(names):
        if (ROOT / name.replace(".", "/")).is_dir() or (ROOT / f"{name.replace('.', '/')}.py").exists():
            names |= {f"{name}.{member}" for member in getattr(import_module(name), "__all__", ())}
    return names


def library_names(source):
    """The imported names, and the attributes that are read from imported modules."""
    tree, bound = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound |= {each.asname or each.name: prefix + each.name for each in node.names}
    names = set(bound.values())
    modules = {f"distembed.{name}" for name, value in vars(de).items() if isinstance(value, type(de))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, dot, rest = ast.unparse(node.value).partition(".")
            if (owner := bound.get(first, "") + dot + rest) in {"distembed", *modules}:
                names.add(f"{owner}.{node.attr}")
    return {name for name in names if re.match(r"distembed(?!\.experiment)", name)}


def test_experiment_uses_only_public_names():
    public = public_names()
    private = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in (ROOT / "distembed/experiment").rglob("*.py")
        for name in library_names(path.read_text()) - public
    }
    assert private == set()


def test_the_check_sees_each_way_to_reach_a_private_name():
    source = "import distembed as de\nfrom distembed.comm import ranks\nde.flags._validate_flags\nde.save"
    assert library_names(source) - public_names() == {
        "distembed.comm.ranks",
        "distembed.flags._validate_flags",
    }
