"""A save goes wrong at each of its file-system calls in turn. The old or the new checkpoint is always whole.

`pytest tests/checkpoint/test_crashes.py -m slow -s` runs and counts every point.
"""

import logging
import random
import shutil
import threading
from functools import cache
from itertools import product
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distembed as de
from distembed.experiment.training.run_folder import RunFolder
from tests.checkpoint.faulty_disk import KINDS, Disk, Fault, Stopped
from tests.checkpoint.training import same
from tests.support.simulated import simulate

OLD, NEW, NEXT = 1, 2, 3
NAME = "step-1"


class Case(NamedTuple):
    world: int
    last_to_write: int | None  # of an asynchronous save; None for a synchronous one
    before: str  # what is at the path
    stale: bool

    def __str__(self):
        saving = "synchronous" if self.last_to_write is None else f"rank {self.last_to_write} last"
        return f"{self.world} ranks, {saving}, over {self.before}" + ", stale names" * self.stale


BEFORE = "nothing", "a checkpoint", "a killed save", "a checkpoint and killed saves"
WAYS = [(1, None, False), (1, 0, False), *product([2], [None, 0, 1], [False, True])]
CASES = [Case(world, last, before, stale) for world, last, stale in WAYS for before in BEFORE]


def unsharded(version):
    tables = de.EmbeddingBagCollection([de.EmbeddingBagConfig(4, 2, "t")], seed=version)
    model = nn.ModuleDict({"tables": tables})
    model.register_buffer("dense", torch.tensor([version]))
    return model


@cache
def plan_for(world):
    return de.plan(unsharded(0), de.Topology(world), sharding={"t": "row_wise"})


def long_table():
    return de.EmbeddingBagCollection([de.EmbeddingBagConfig(600, 2, "t")], seed=0)


def changed_since(group, earlier, version):
    """A model that has loaded `earlier`, and written two rows that no other version writes."""
    plan = de.plan(long_table(), de.Topology(group.size()), sharding={"t": "row_wise"})
    de.load(earlier, model := de.shard(long_table(), plan, group=group))
    de.write_rows(model, "t", [version, 599 - version], torch.full((2, 2), version))
    return model


def save(disk, world, last_to_write, version, name=NAME, then=None, since=None):
    """Each rank's outcome: None, or what it raised."""
    outcomes, handles, others_done = [None] * world, [], threading.Event()

    def hold_back(node):
        if node == last_to_write and threading.current_thread().name.startswith("distembed-save"):
            assert others_done.wait(60)

    def run(group):
        try:
            if since:
                model = changed_since(group, since, version)
            else:
                model = de.shard(unsharded(version), plan_for(world), group=group)
            with disk.node(group.rank()):
                handle = de.save(
                    disk.root / name,
                    model,
                    extra=version,
                    asynchronous=last_to_write is not None,
                    since=since,
                )
                if handle is not None:
                    handles.append(handle)
                    if group.rank() != last_to_write:
                        handle._written.exception()
                    dist.all_reduce(torch.zeros(1), group=group)
                    others_done.set()
                    handle.result()
                if then and group.rank() == 0:
                    then()
        except de.CheckpointError as error:
            outcomes[group.rank()] = error
        except BaseException as error:
            outcomes[group.rank()] = error
            raise

    disk.before_call = hold_back
    with disk.mounted():
        try:
            simulate(world, run)
        except (Stopped, KeyboardInterrupt):
            pass
        except OSError:
            assert then, "a save raises CheckpointError"
        finally:
            others_done.set()
            for handle in handles:  # a survivor's thread writes on, until its process exits
                handle._written.exception()
                handle._release(published=None)
    return outcomes


def version_at(path):
    """Which save the path holds, having checked every value of it."""
    if not path.exists():
        return None
    version = de.load(path, model := unsharded(0))
    same(model.state_dict(), unsharded(version).state_dict())
    return version


def prepare(folder, before):
    folder.mkdir()
    if before == "nothing":
        return
    de.save(path := folder / NAME, unsharded(0), extra=0)
    (replaced,) = path.glob("data-*")
    kept = shutil.copytree(replaced, folder / "kept")
    de.save(path, unsharded(OLD), extra=OLD)
    if "killed" in before:  # one after it had published, and one before
        shutil.copytree(kept, replaced)
        (shutil.copytree(kept, path / f"data-{'0' * 16}") / "manifest.json").touch()
    shutil.rmtree(kept)
    if before == "a killed save":  # just before its last rename
        path.rename(folder / f".{NAME}.saving")


@pytest.fixture(scope="module")
def new_disk(tmp_path_factory):
    starts, folder = tmp_path_factory.mktemp("starts"), tmp_path_factory.mktemp("crashes") / "latest"
    for before in BEFORE:
        prepare(starts / before, before)

    def make(before, stale=False):
        shutil.rmtree(folder, ignore_errors=True)
        disk = Disk(folder, stale=stale)
        shutil.copytree(starts / before, disk.root, dirs_exist_ok=True)
        return disk

    logging.disable(logging.ERROR)  # each failed background save is logged
    yield make
    logging.disable(logging.NOTSET)


def assert_tidy(disk, world):
    """The folder, its manifest, its data folder, and a file for each rank."""
    assert len(found := list(disk.root.rglob("*"))) == 3 + world, found


def all_faults(new_disk, case):
    disk = new_disk(case.before, case.stale)
    assert save(disk, case.world, case.last_to_write, NEW) == [None] * case.world
    assert version_at(disk.root / NAME) == NEW
    assert_tidy(disk, case.world)
    return faults_at_each_call(disk)


def faults_at_each_call(disk):
    calls = [(node, call) for node, count in sorted(disk.calls.items()) for call in range(count)]
    return [Fault(kind, node, call) for kind in KINDS for node, call in calls]


def crash(new_disk, case, fault):
    """Returns the version that was left."""
    disk = new_disk(case.before, case.stale)
    path, old = disk.root / NAME, OLD if "checkpoint" in case.before else None
    disk.arm(fault)
    outcomes = save(disk, case.world, case.last_to_write, NEW)
    assert disk.fired
    if fault.kind == "power cut":
        disk.lose_unsynced()
    if fault.kind.startswith("fail"):
        assert len({type(each) for each in outcomes}) == 1, "the ranks must fail together"
    left = version_at(path)
    assert left in ([NEW] if None in outcomes else [old, NEW])

    disk.arm(None)
    if case.stale:  # a node that is still wrong about the folder may fail, but must lose nothing
        outcomes = save(disk, case.world, case.last_to_write, NEXT)
        assert version_at(path) in ([NEXT] if None in outcomes else [left, NEXT])
        disk.expire_caches()
    assert save(disk, case.world, None, NEXT) == [None] * case.world
    assert version_at(path) == NEXT
    assert_tidy(disk, case.world)
    return left


def crash_at_each(new_disk, case, faults):
    left = []
    for fault in faults:
        try:
            left.append(crash(new_disk, case, fault))
        except BaseException as error:
            error.add_note(f"{case}: {fault}")
            raise
    return left


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_sample_of_crashes(case, new_disk):
    crash_at_each(new_disk, case, random.Random(str(case)).sample(all_faults(new_disk, case), 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_crash(case, new_disk):
    left = crash_at_each(new_disk, case, all_faults(new_disk, case))
    assert 0 < left.count(NEW) < len(left)
    print(f"{case}: {len(left)} points, of which {left.count(NEW)} left the new checkpoint")


def versions_in(path):
    """The saves whose rows a checkpoint of `long_table` holds, having checked every value of it."""
    if not path.exists():
        return None
    last = de.load(path, model := long_table())
    (found,), (expected,) = model.state_dict().values(), long_table().state_dict().values()
    versions = [version for version in (OLD, NEW, NEXT) if found[version, 0] == version]
    for version in versions:
        expected[[version, 599 - version]] = version
    same(found, expected)
    assert last == versions[-1]
    return versions


@pytest.mark.parametrize("points", [5, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [NAME, "step-2"])
@pytest.mark.parametrize(
    ("world", "last_to_write", "stale"), [(1, None, False), (2, None, True), (2, 1, False)]
)
def test_an_incremental_save_that_crashes_loses_nothing(world, last_to_write, stale, name, points, new_disk):
    def attempt(fault):
        disk = new_disk("nothing", stale)
        earlier, path = disk.root / NAME, disk.root / name
        de.save(earlier, model := long_table())
        de.write_rows(model, "t", [OLD, 599 - OLD], torch.full((2, 2), OLD))
        de.save(earlier, model, extra=OLD, since=earlier)
        disk.arm(fault)
        outcomes, calls = (
            save(disk, world, last_to_write, NEW, name, since=earlier),
            faults_at_each_call(disk),
        )
        assert disk.fired or b'"layer": 2' in (path / "manifest.json").read_bytes()
        if fault and fault.kind == "power cut":
            disk.lose_unsynced()
        before = [OLD] if path == earlier else None
        assert (left := versions_in(path)) in ([[OLD, NEW]] if None in outcomes else [before, [OLD, NEW]]), (
            fault
        )
        assert path == earlier or versions_in(earlier) == [OLD], fault

        disk.arm(None)
        disk.expire_caches()
        assert save(disk, world, None, NEXT, name, since=path if left else earlier) == [None] * world, fault
        if path != earlier:
            shutil.rmtree(earlier)
        assert versions_in(path) == [*(left or [OLD]), NEXT], fault
        assert list(disk.root.iterdir()) == [path] and len(list(path.iterdir())) == 2, fault
        return calls

    faults = attempt(None)
    for fault in random.Random(name).sample(faults, points or len(faults)):
        attempt(fault)
    print(f"an incremental save: {points or len(faults)} points")


@pytest.mark.parametrize("points", [12, pytest.param(None, marks=pytest.mark.slow)])
def test_a_run_that_crashes_while_it_saves_and_prunes_has_its_best_checkpoint(points, new_disk):
    def attempt(fault):
        disk = new_disk("nothing", stale=True)
        run = RunFolder(disk.root)
        run.claim(chose_batch_size=False)
        de.save(run.checkpoint(OLD), unsharded(OLD), extra=OLD)
        run.keep_only({OLD}, best=OLD)
        disk.arm(fault)
        save(disk, 2, 1, NEW, f"checkpoints/step-{NEW}", then=lambda: run.keep_only({NEW}, best=NEW))
        if fault and fault.kind == "power cut":
            disk.lose_unsynced()
        assert [version_at(run.checkpoint(step)) for step in run.saved_steps()] == run.saved_steps(), fault
        assert version_at(run.best_checkpoint()) in (OLD, NEW), fault
        run.keep_only(newest := run.saved_steps()[-1:], best=newest[0])
        assert list((disk.root / "checkpoints").iterdir()) == [run.best_checkpoint()], fault
        return disk

    faults = faults_at_each_call(attempt(None))
    for fault in random.Random(0).sample(faults, points or len(faults)):
        assert attempt(fault).fired
    print(f"a run folder: {points or len(faults)} points")


@pytest.mark.parametrize("world", [2, 3])
def test_nodes_with_stale_names_take_turns_to_publish(world, new_disk):
    disk = new_disk("a checkpoint", stale=True)
    for version, last in enumerate([1, world - 1, 0, None, 1, 1], NEW):
        assert save(disk, world, last, version) == [None] * world
        assert version_at(disk.root / NAME) == version
    assert_tidy(disk, world)


def test_a_stale_hidden_name_does_not_lead_a_save_into_a_checkpoint_that_was_moved(new_disk):
    disk = new_disk("nothing")
    save(disk, 1, None, OLD, "moved")
    disk.remember(0, disk.root / f".{NAME}.saving", disk.root / "moved")
    assert save(disk, 1, None, NEW) == [None]
    assert [version_at(disk.root / name) for name in ("moved", NAME)] == [OLD, NEW]


def test_a_run_folder_keeps_a_checkpoint_whose_hidden_name_is_still_listed(new_disk):
    disk = new_disk("nothing")
    run, folder = RunFolder(disk.root), disk.root / "checkpoints"
    run.claim(chose_batch_size=False)
    for step in 1, 2:
        de.save(run.checkpoint(step), unsharded(step), extra=step)
    (folder / ".step-3.saving").mkdir()
    listed = [folder / f".step-{step}.saving" for step in (1, 2)]
    for step, name in enumerate(listed, 1):
        disk.remember(0, name, run.checkpoint(step))
    glob = type(folder).glob
    with disk.mounted(), disk.node(0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(folder), "glob", lambda self, pattern: [*listed, *glob(self, pattern)])
        run.keep_only({2}, best=2)
    assert [each.name for each in folder.iterdir()] == ["step-2"] and version_at(run.checkpoint(2)) == 2


def test_the_room_of_killed_saves_is_freed_before_a_save_writes(new_disk):
    disk, seen = new_disk("a checkpoint and killed saves"), set()
    disk.refuses = lambda call, path: path.suffix == ".safetensors" and seen.update(path.parents[1].iterdir())
    assert save(disk, 1, None, NEW) == [None]
    assert len(seen) == 3  # the manifest, the old data and the new


@pytest.mark.parametrize("last_to_write", [None, 1])
@pytest.mark.parametrize(
    ("before", "renames_files"), [("nothing", False), ("nothing", True), ("a checkpoint", False)]
)
def test_a_mount_that_cannot_rename_is_refused_before_any_byte(
    before, renames_files, last_to_write, new_disk
):
    disk = new_disk(before)
    disk.refuses = lambda call, path: (
        call in ("rename", "replace") and not (renames_files and not path.is_dir())
    )
    held = sorted(disk.root.rglob("*"))
    for outcome in save(disk, 2, last_to_write, NEW):
        assert "save to a local or network disk and copy" in str(outcome)
    assert disk.bytes_written == 0 and sorted(disk.root.rglob("*")) == held


def test_what_is_copied_to_a_mount_that_cannot_rename_loads_there(new_disk, tmp_path):
    disk, model = new_disk("nothing"), unsharded(0)
    disk.refuses = lambda call, path: call in ("rename", "replace")
    de.save(tmp_path, unsharded(NEW), extra=NEW)
    shutil.copytree(tmp_path, disk.root / NAME)
    with disk.mounted(), disk.node(0):
        assert de.load(disk.root / NAME, model) == NEW
        with pytest.raises(OSError, match="save to a local or network disk and copy"):
            plan_for(1).save(disk.root / "plan.json")
    assert disk.bytes_written == 0 and [each.name for each in disk.root.iterdir()] == [NAME]
