"""The manual's Python examples run as written and print what it says, and its links lead somewhere."""

import doctest
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.experiment.runs import distembed, finish, free_port, python
from tests.support.datafiles import write

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("[A-Z]*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RECIPES, DAILY_LOOP = ROOT / "docs" / "recipes.md", ROOT / "docs" / "daily-loop.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def examples(page):
    """Padded with blank lines, so that a traceback names the page's own line. ```py marks a fragment."""
    text = page.read_text("utf-8")
    blocks = (block for block in FENCE.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def outputs(page, language="python"):
    """For each block, the ```text block right after it, or None."""
    text = page.read_text("utf-8")
    following = (
        FENCE.match(text, block.end() + len("\n\n")) for block in FENCE.finditer(text) if block[1] == language
    )
    return [block[2] if block and block[1] == "text" else None for block in following]


def assert_printed(printed, shown):
    """`...` in the manual stands for any text."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert shown is None or doctest.OutputChecker().check_output(shown, printed, flags), printed


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """Headings as GitHub spells them, and the names in a page of the API reference."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = set(re.findall(r"^::: (.*)", prose(page), re.MULTILINE))
    return names | {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != RECIPES], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    if any("import torchrec" in code for code in examples(page)):
        pytest.importorskip("torchrec")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for code, shown in zip(examples(page), outputs(page), strict=True):
        exec(compile(code, page, "exec"), namespace)
        assert_printed(capsys.readouterr().out, shown)


def test_the_daily_loops_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at, day in enumerate(["monday", "tuesday", "wednesday"], 1):
        rows = [(f"u{n % 31 * at}", f"i{n % (9 * at)}", int(n % 3 == 0)) for n in range(300)]
        write(tmp_path / f"{day}.csv", [("user", "item", "clicked"), *rows])
    (block,) = (block[2] for block in FENCE.finditer(DAILY_LOOP.read_text("utf-8")) if block[1] == "sh")
    for line in block.splitlines():
        quick = ["train.max_steps=20"] if "data.path" in line else []
        printed = distembed(*shlex.split(line)[1:], *quick).stdout
    assert len(printed.splitlines()) == 1 + len(rows)


def without_numbers(text):
    return re.sub(r"\d+([.,]\d+)*", "0", text)


@pytest.mark.slow
def test_the_command_line_guides_run_one_after_another(tmp_path, monkeypatch, capsys):
    """Their numbers move with the order of sums, so only the test metrics are compared, and loosely."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for page in (ROOT / "docs" / name for name in ("csv.md", "tasks.md", "own-model.md", "serving.md")):
        blocks = [block.groups() for block in FENCE.finditer(page.read_text("utf-8"))]
        for (language, code), (following, shown) in pairwise([*blocks, ("", "")]):
            if language == "sh":
                commands = [
                    shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
                ]
                results = [distembed(*command[1:]) for command in commands]
                printed = "".join(result.stderr + result.stdout for result in results)
            elif name := re.match(r"# (\w+\.py)\n", code):
                Path(name[1]).write_text(code)
            elif language in ("python", "py"):
                exec(code, namespace)
                printed = capsys.readouterr().out
            if following == "text":
                assert_printed(without_numbers(printed), without_numbers(shown))
                found, expected = (re.findall(r"^test \S+ ([\d.]+)", text, re.M) for text in (printed, shown))
                assert list(map(float, found)) == pytest.approx(list(map(float, expected)), abs=0.02)


@pytest.mark.slow
def test_the_recipes_run_on_two_ranks(tmp_path):
    pytest.importorskip("torchrec")
    (tmp_path / "recipes.py").write_text("".join(examples(RECIPES)))
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    with python(*torchrun, f"--master-port={free_port()}", "recipes.py", cwd=tmp_path) as process:
        finish(process)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^:)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and not {anchor, anchor.rpartition(".")[0]} & anchors(target)):
            broken.append(link)
    assert broken == []
