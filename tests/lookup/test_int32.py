"""int32 ids: on the wire, behind the kill switch, and never wrapping."""

import os
import warnings

import pytest
import torch

import distembed as de
from distembed.lookup import spec
from tests.support.batches import bags, one_hot
from tests.support.simulated import simulate


def build(group, rows=100, width=4, kind="row_wise", storage=None, **options):
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(rows, width, "t")], device="meta", seed=0)
    plan = de.plan(
        model, de.Topology(group.size()), sharding={"t": kind}, strategy={"t": "direct"}, storage=storage
    )
    model = de.shard(model, plan, group=group, device="cpu", **options)
    return model, de.optim.SGD(model, lr=0.5)


def step(model, optimizer, batch):
    """Returns the id bytes sent."""
    before = model.stats()["id_bytes_sent"]
    model(batch).values().square().sum().backward()
    optimizer.step()
    return model.stats()["id_bytes_sent"] - before


def switch_off(group, folder):
    """Each rank has its own file, so that rank 1 sees the operator's edit a step before rank 0."""
    path, batch = folder / f"{group.rank()}.yaml", bags(t=[[1, 60, 2], [99]])
    edits = {1: "int32_indices: [fal", 3 - group.rank(): "int32_indices: false", 4: "int32_indices: true"}
    narrow, wide, sent = build(group, index_dtype=torch.int32), build(group), []
    path.write_text("int32_indices: true\n")
    os.environ["DISTEMBED_FLAGS_FILE"] = str(path)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for number in range(5):
                if number in edits:
                    path.write_text(edits[number])
                sent.append(step(*narrow, batch) / step(*wide, batch))
    finally:
        del os.environ["DISTEMBED_FLAGS_FILE"]
    assert [str(path) in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(de.full_state_dict(narrow[0]), de.full_state_dict(wide[0]), atol=0, rtol=0)
    return sent


def test_the_kill_switch_in_a_running_job(ranks, tmp_path):
    assert ranks(2, switch_off, tmp_path) == [[0.5, 0.5, 1, 1, 0.5]] * 2


@pytest.mark.parametrize(
    ("world", "kind", "rows"),
    [(1, "table_wise", 2**33), (2, "table_wise", 2**33), (2, "row_wise", 2**32 - 2)],
)
def test_ids_past_int32_reach_their_own_rows(tmp_path, world, kind, rows):
    def run(group, dtype):
        storage = {"t": de.SSD(tmp_path / str(dtype), cache_rows=8)}
        model, optimizer = build(group, rows, 2, kind, storage, index_dtype=dtype)
        for _ in range(2):
            step(model, optimizer, one_hot(t=[rows - 1, 2**31 + 2]))
        return model(one_hot(t=[rows - 1, 2**31 + 2, (rows - 1) % 2**31, 2])).values().detach()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = simulate(world, run, torch.int32)
    assert len(caught) == (world if kind == "table_wise" else 0)  # row-wise shards are small enough
    torch.testing.assert_close(found, simulate(world, run, torch.int64), atol=0, rtol=0)
    assert not found[0][:2].any() and found[0][2:].all()  # a rate of 0.5 on a square takes a row to zero


def test_a_batch_too_large_for_int32_on_one_rank_widens_all(monkeypatch):
    monkeypatch.setattr(spec, "INT32_LIMIT", 60)

    def run(group, dtype):
        pair, large = build(group, index_dtype=dtype), bags(t=[list(range(20, 90 if group.rank() else 60))])
        return [step(*pair, batch) for batch in (large, large, one_hot(t=[1, 99]))]

    with pytest.warns(UserWarning, match="70 ids are too many for int32") as caught:
        found = simulate(2, run, torch.int32)
    assert len(caught) == 1
    assert found == [[a, b, c // 2] for a, b, c in simulate(2, run, torch.int64)]
