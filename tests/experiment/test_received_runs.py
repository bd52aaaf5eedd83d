"""A run folder from someone else runs no code, resolves nothing and writes nothing outside itself."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.experiment.runs import SMALL, distembed, summary, train
from tests.support.datafiles import write

MARKS_ITS_IMPORT = """
import pathlib
from distembed.experiment.tasks import Binary
pathlib.Path("code-ran").touch()
"""
ONE_MORE_STEP = "train.epochs=3", "train.max_steps=21"
STARTS = [
    ("train", "resume=run", *ONE_MORE_STEP),
    ("train", "resume=run", "output=next", *ONE_MORE_STEP),
    ("train", "init_from=run", "output=next", "train.max_steps=1"),
    ("train", "run/config.yaml", "output=next", "train.max_steps=1"),
    ("train", "extends.yaml", "output=next", "train.max_steps=1"),
    ("plan", "init_from=run"),
]


@pytest.fixture(autouse=True)
def run(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("extends.yaml").write_text("extends: run/config.yaml")
    return shutil.copytree(small_run, tmp_path / "run")


def edit_config(key, value):
    section = values = yaml.safe_load(Path("run/config.yaml").read_text())
    *sections, name = key.split(".")
    for each in sections:
        section = section[each]
    section[name] = value
    Path("run/config.yaml").write_text(yaml.safe_dump(values))


@pytest.mark.parametrize("key", ["task", "model.name"])
@pytest.mark.parametrize("command", [*STARTS, ("export", "run"), ("embeddings", "run", "C1", "out.parquet")])
def test_code_that_it_names_is_refused(key, command):
    write(Path("run/extra.py"), MARKS_ITS_IMPORT)
    edit_config(key, "run/extra.py:Binary")
    assert "if you trust it, add --trust-code" in distembed(*command, status=1).stderr
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("command", [*STARTS, ("export", "run")])
def test_an_update_rule_that_it_names_is_refused(command):
    write(Path("run/extra.py"), MARKS_ITS_IMPORT)
    edit_config("optimizer.tables", {"name": "Custom", "options": {"rule": "run/extra.py:Binary"}})
    assert "options.rule: 'run/extra.py:Binary'; if you trust it" in distembed(*command, status=1).stderr
    assert not Path("code-ran").exists()


@pytest.mark.parametrize("consent", ["--trust-code", "task=run/extra.py:Binary"])
def test_code_runs_once_the_user_trusts_or_names_it(consent):
    write(Path("run/extra.py"), MARKS_ITS_IMPORT)
    edit_config("task", "run/extra.py:Binary")
    distembed(*STARTS[2], consent)
    assert Path("code-ran").exists()


@pytest.mark.parametrize("command", [*STARTS, (*STARTS[0], "--trust-code")])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("topology.ssd_directory", "${oc.env:PRIVATE}"),
        ("topology.ssd_directory", r"\\${oc.env:PRIVATE}"),
        ("extends", "../extends.yaml"),
    ],
)
def test_nothing_in_its_config_is_resolved(command, key, value, monkeypatch):
    monkeypatch.setenv("PRIVATE", "secret")
    edit_config(key, value)
    message = distembed(*command, status=1).stderr
    assert "is not resolved in a run folder" in message and "secret" not in message


@pytest.mark.parametrize(
    "entry", ["metrics.jsonl", "run.json", ".lock", "summary.json", "checkpoints", "encoder/rows.sha256"]
)
@pytest.mark.parametrize("command", STARTS[:2])
def test_a_link_out_of_it_is_not_followed(run, entry, command):
    outside, link = Path("outside").absolute(), run / entry
    link.rename(outside) if link.exists() else outside.write_text("mine")
    link.symlink_to(outside)

    def contents():
        return {path: path.read_bytes() for path in (outside, *outside.rglob("*")) if path.is_file()}

    before = contents()
    assert "outside the run; if you trust it" in distembed(*command, status=1).stderr
    assert contents() == before


def test_a_hard_link_keeps_its_contents(run):
    Path("mine").write_text(text := "my own\n" * 1000)
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").hardlink_to("mine")
    distembed(*STARTS[0])
    assert Path("mine").read_text() == text


def test_its_output_is_not_written_to():
    edit_config("output", "outside")
    assert "already holds a run" in distembed("train", "run/config.yaml", status=1).stderr
    distembed(*STARTS[0])
    assert not Path("outside").exists() and summary(Path("run"))["steps"] == 21


@pytest.mark.parametrize("in_plan", [False, True])
def test_its_scratch_folders_are_used_only_if_trusted(in_plan):
    storage = {"C3": {"directory": "outside", "cache_rows": 200}}
    if in_plan:
        distembed("plan", *SMALL, f"sharding.storage={storage}", "--json", "run/own-plan.json")
    edit_config(*(("sharding.plan", "run/own-plan.json") if in_plan else ("sharding.storage", storage)))
    assert "add --trust-code" in distembed(*STARTS[1]).stderr
    assert not Path("outside").exists()
    distembed(*STARTS[0], "--trust-code")
    assert Path("outside").exists()


def test_its_cache_is_not_written_to():
    log = write(Path("log.csv"), [("user", "y"), *((n % 7, n % 2) for n in range(60))])
    train(
        None, f"data.path={log}", "data={label: y, cache_dir: outside}", "train.max_steps=1", "output=cached"
    )
    shutil.rmtree("outside")
    train(None, "resume=cached", "train.max_steps=2")
    assert not Path("outside").exists()


def test_escape_codes_in_names_do_not_reach_the_terminal():
    name = "shop\x1b]0;title\x07\x1b[2J\x9b"
    write(Path("log.csv"), [(name, "y"), *((n % 7, n % 2) for n in range(60))])
    start = "train", "data.path=log.csv", "data.label=y", "train.max_steps=1", "output=next"
    for printed in distembed(*start, "data.table_rows.x=9", status=1).output, distembed(*start).output:
        assert r"shop\x1b]0;title\x07" in printed and not {*printed} & {*"\x1b\x07\x9b"}


def test_an_advised_command_holds_the_runs_name_as_one_word():
    Path(name := "my run; echo x").mkdir()
    advice = distembed("predict", name, "log.csv", status=1).stderr.partition("with: ")[2]
    assert shlex.split(advice) == ["distembed", "export", name]
