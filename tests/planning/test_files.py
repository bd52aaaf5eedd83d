"""A plan as JSON, as text and as a picture."""

import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import distembed as de
from tests.planning.models import GIB, bags, batch

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan-v1.json"


def test_a_version_1_plan_opens():
    plan = de.Plan.load(FIXTURE)
    assert (plan.topology.world_size, plan.topology.local_world_size) == (4, 2)
    assert plan.topology.calibration.seconds.step == 0.002
    assert plan.shards("user") == [
        (3, range(100), range(4)),
        (0, range(100), range(4, 16)),
        (1, range(100, 1000), range(4)),
        (1, range(100, 1000), range(4, 16)),
    ]
    user, item, country = plan.placements.values()
    assert (user.strategy, user.storage) == ("node_reduce", de.Host(cache_rows=64))
    assert (item.strategy, item.storage) == ("gather", de.SSD("rows", cache_rows=8))
    assert country.replicated and plan.workload.tables["item"].skew
    assert "country" in str(plan)


def test_a_saved_plan_loads_equal(tmp_path):
    samples = batch(2, **{"表 ü": range(40)})
    plan = de.plan(bags(**{"表 ü": (50, 8), "b": (2**40, 8)}), de.Topology(3), samples=samples)
    plan.save(tmp_path / "new" / "plan.json")
    loaded = de.Plan.load(tmp_path / "new" / "plan.json")
    assert loaded == plan and str(loaded) == str(plan) and loaded.fingerprint() == plan.fingerprint()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["plan.json"]


def test_the_fingerprint_covers_what_runs_and_nothing_else():
    plan = de.Plan.load(FIXTURE)

    def changed(table, **fields):
        return replace(plan, placements=plan.placements | {table: replace(plan.placements[table], **fields)})

    same = [
        changed("item", reason="", kind="other", storage=de.SSD("elsewhere", cache_rows=8)),
        replace(plan, topology=de.Topology(4, 2, 7 * GIB), workload=replace(plan.workload, batch_size=3)),
        replace(plan, placements=dict(reversed(plan.placements.items()))),
    ]
    different = [
        changed("user", row_cuts=(101,)),
        changed("user", column_cuts=(5,)),
        changed("user", ranks=((3, 0), (1, 2))),
        changed("user", strategy="direct"),
        changed("user", storage=None),
        changed("user", storage=de.Host(cache_rows=65)),
        changed("user", storage=de.SSD("rows", cache_rows=64)),
        replace(plan, topology=de.Topology(4, 4)),
        replace(plan, topology=de.Topology(5, 2)),
    ]
    assert {each.fingerprint() for each in same} == {plan.fingerprint()}
    assert len({each.fingerprint() for each in (plan, *different)}) == len(different) + 1


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "version 2"),
        ("format", "other", "not a plan"),
        ("placements", [], "malformed"),
        ("placements/user/ranks", [[3, 0], [1, 4]], "table 'user': a cell is on rank 4"),
        ("placements/user/row_cuts", [1000], "table 'user': a row cut is 1000"),
        ("placements/user/row_cuts", [], "a rank for each cell"),
        ("placements/user/rows", 2000, "placed as 2000 × 16"),
        ("placements/user/stratgy", "direct", "stratgy"),
        ("placements/user/storage", {"tier": "tape"}, "unknown tier 'tape'"),
        ("placements/country/ranks", [[0]], "a replicated table has no"),
        ("placements/extra", {"rows": 1, "columns": 1, "replicated": True}, "extra"),
        ("tables/item/rule", "newton", "unknown update rule"),
        ("tables/item/skew/ids", [1], "not a histogram"),
        ("topology/world_size", 2, "expected one of 0 to 1"),
        ("topology/calibration/seconds/step", -1, "the rate step"),
    ],
)
def test_a_wrong_edit_is_named(tmp_path, path, value, message):
    entry = document = json.loads(FIXTURE.read_text())
    *parents, key = path.split("/")
    for parent in parents:
        entry = entry[parent]
    entry[key] = value
    (tmp_path / "edited.json").write_text(json.dumps(document))
    with pytest.raises(de.PlanError, match=f"edited.json: .*{message}"):
        de.Plan.load(tmp_path / "edited.json")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff\xfe\x00",
        b'{"format": "distembed-plan", "version": 1}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(de.PlanError, match="other: "):
        de.Plan.load(tmp_path / "other")


def test_the_report_has_every_table_rank_and_reason():
    plan = de.plan(bags(big=(2**28, 64), small=(10, 4)), de.Topology(4, 4, 40 * GIB))
    lines = [line.split() for line in str(plan).splitlines() if line]
    assert [line[0] for line in lines].count("big") == 2 and all(
        [str(r), "0"] in [x[:2] for x in lines] for r in range(4)
    )
    assert "whole it needs 65 GiB, and a device has room for 36 GiB" in str(plan)
    assert len(str(de.plan(bags(a=(10, 4)), de.Topology(1024, 8))).splitlines()) < 40


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_and_the_picture_needs_no_other_file():
    names = ['<script>x</script>" onclick="y', "a&b\x1b[31m"]
    plan = de.plan(bags(**dict.fromkeys(names, (10**6, 64))), de.Topology(4, 2), together=[names])
    page = _Page(plan.to_html())
    assert set(names) <= set(page.texts)
    assert not page.tags & {"script", "link", "img"}
    assert not {key for key, _ in page.attributes} & {"onclick", "src", "href"}
    hints = [
        value for key, value in page.attributes if key == "title" and value.startswith(f"{names[0]}: rows")
    ]
    assert len(hints) == 2 * len(plan.shards(names[0]))  # a block of memory and one of time
    assert "\x1b" not in str(plan)
