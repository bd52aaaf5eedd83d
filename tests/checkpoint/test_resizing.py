"""`load(resize=True)`."""

import warnings
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import distembed as de
from tests.checkpoint.test_increments import contents, manifest, step
from tests.checkpoint.training import same
from tests.support.batches import one_hot
from tests.support.by_id import KEY, Job, Setup, joined
from tests.support.dynamic_oracle import bucket_of
from tests.support.simulated import simulate


def fixed(rows, seed, device="meta", **options):
    """Its range of initial values follows its size."""
    return de.EmbeddingBagCollection(
        [de.EmbeddingBagConfig(rows, 4, "t", **options)], device=device, seed=seed
    )


def grow(group, rows, sharding, storage, path):
    model = fixed(rows, seed=rows)
    plan = de.plan(
        model, de.Topology(group.size()), batch_size=1, sharding={"t": sharding}, storage={"t": storage}
    )
    model = de.shard(model, plan, group=group)
    optimizer = de.optim.RowWiseAdagrad(model, lr=0.5)
    for load in True, False:
        model(one_hot(t=[rows - 1 - load, 1])).values().sum().backward()
        optimizer.step()
        if load and path.exists():
            de.load(path, model, optimizer, resize=True)
            loaded = de.full_state_dict(model)[f"{KEY}.weight"]
        elif load:
            loaded = de.full_state_dict(model)[f"{KEY}.weight"]
    de.save(path, model, optimizer)
    return loaded, de.full_state_dict(model)[f"{KEY}.weight"]


@pytest.mark.parametrize(
    "storages", [[None] * 4, [de.Host(8)] * 4, [de.Host(8), de.Host(8), None, de.Host(8)]]
)
def test_further_rows_get_initial_values_and_zero_state(storages, tmp_path):
    trained = None
    legs = zip(
        [30, 50, 51, 90],
        [1, 2, 3, 2],
        ["table_wise", "row_wise", "row_wise", "column_wise"],
        storages,
        strict=True,
    )
    for rows, world, sharding, storage in legs:
        before, (loaded, trained) = (
            trained,
            simulate(world, grow, rows, sharding, storage, tmp_path / "saved")[0],
        )
        if before is not None:
            initial = fixed(rows, seed=rows, device="cpu").state_dict()[f"{KEY}.weight"]
            same(loaded, torch.cat([before, initial[len(before) :]]))
            torch.testing.assert_close(trained[-1], loaded[-1] - 0.5)  # Adagrad's first step
        same(torch.cat([rows for _, rows in de.iter_rows(tmp_path / "saved", "t")]), trained)
    if all(storages):
        assert sum(piece["listed"] for piece in manifest(tmp_path / "saved")["pieces"]) < 20


def test_several_tables_grow_at_once(tmp_path, small_chunks):
    def tables(factor, seed):
        configs = [de.EmbeddingBagConfig(factor * rows, 4, f"t{rows}") for rows in range(70, 700, 70)]
        return de.EmbeddingBagCollection(configs, seed=seed)

    de.save(tmp_path, small := tables(1, seed=0))
    de.load(tmp_path, large := tables(2, seed=1), resize=True)
    for found, old, initial in zip(
        *(each.parameters() for each in (large, small, tables(2, 1))), strict=True
    ):
        same(found, torch.cat([old, initial[len(old) :]]))


@pytest.mark.parametrize("init_fn", [None, torch.nn.init.ones_])
def test_an_unsharded_table_grows_with_its_torch_optimizer(init_fn, tmp_path):
    small, large = fixed(5, 0, "cpu"), fixed(8, 1, "cpu", init_fn=init_fn)
    first, second = (torch.optim.Adagrad(each.parameters()) for each in (small, large))
    small(one_hot(t=[1, 4])).values().sum().backward()
    first.step()
    de.save(tmp_path, small, first)
    (old,), (new,) = small.parameters(), large.parameters()
    expected = torch.cat([old, new[5:]]), torch.cat([first.state[old]["sum"], torch.zeros(3, 4)])
    with pytest.raises(de.CheckpointError, match="pass resize=True"):
        de.load(tmp_path, large, second)
    de.load(tmp_path, large, second, resize=True)
    same((new, second.state[new]["sum"]), expected)
    for other in fixed(4, 0, "cpu"), fixed(8, 0, "cpu", data_type="FP16"):
        with pytest.raises(de.CheckpointError, match=r"is \(5, 4\) .* in the model$"):
            de.load(tmp_path, other, resize=True)


def by_id(path, setup):
    """Each held id's score, weights and moments; and each waiting id's score."""
    state, moments = contents(path, setup)
    ((second,),) = (each.values() for each in moments.values())
    columns = [state[f"{KEY}.{name}"].tolist() for name in ("row_ids", "scores", "weight")]
    oldest = int(state[f"{KEY}.clock"][0]) - (setup.dynamic.ttl or 99)
    held = {
        id_: rest
        for id_, *rest in zip(*columns, second.tolist(), strict=True)
        if rest[0] and rest[0] >> 32 > oldest
    }
    waiting = zip(
        *(state.get(f"{KEY}.waiting_{n}", torch.empty(0)).tolist() for n in ("ids", "scores")), strict=True
    )
    return held, {id_: score for id_, score in waiting if score}


def move(group, setup, source, target):
    job = Job(group, setup)
    job.train([50])
    de.load(source, job.model, job.optimizer, resize=True)
    de.save(target, job.model, job.optimizer, since=source)
    return job.rows(), job.train(range(6, 8)), job.rows()


@pytest.mark.parametrize("rule", [de.Dynamic(ttl=4), de.Dynamic(evict="lfu", admit_after=2)])
@pytest.mark.parametrize("capacity", [140, 3000])
def test_a_dynamic_tables_rows_move_by_id_and_its_rule_picks_those_that_stay(
    rule, capacity, tmp_path, small_chunks
):
    job = Job(None, old := Setup(dynamic=rule, rows=1000))
    job.train(range(6))
    de.save(tmp_path / "old", job.model, job.optimizer)
    new, results = replace(old, rows=capacity), []
    for world, sharding, storage in (
        (1, "table_wise", None),
        (2, "row_wise", de.Host(130)),
        (2, "column_wise", None),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            setup = replace(new, sharding=sharding, storage=storage)
            results.append(joined(simulate(world, move, setup, tmp_path / "old", tmp_path / "new")))
    assert results[0] == results[1] == results[2]

    (before, waited), (after, waiting) = by_id(tmp_path / "old", old), by_id(tmp_path / "new", new)
    assert all(before[id_] == row for id_, row in after.items()) and waiting.items() <= waited.items()
    if capacity == 3000:
        assert (after, waiting) == (before, waited) and not caught
        return
    assert len(after) == capacity and f": {len(before) - capacity} of the ids" in str(caught[0].message)
    worth = defaultdict(lambda: ([], []))
    for id_, (score, *_) in before.items():
        worth[bucket_of(id_, capacity)][id_ in after].append(
            score % 2**32 if rule.evict == "lfu" else score >> 32
        )
    assert all(max(left) <= min(stayed) for left, stayed in worth.values())


def test_a_table_that_never_evicts_refuses_to_lose_rows(tmp_path):
    job, small = (Job(None, Setup(dynamic=de.Dynamic(evict=None), rows=rows)) for rows in (1000, 100))
    job.train([0])
    step(small, [7])
    before = small.rows()
    de.save(tmp_path, job.model)
    with pytest.raises(de.CheckpointError, match=r"20 of the ids .* evict is None"):
        de.load(tmp_path, small.model, resize=True)
    assert small.rows() == before


@pytest.mark.parametrize("sharded", [False, True])
def test_further_rows_start_from_adagrads_initial_accumulator(sharded, tmp_path):
    def build(rows):
        model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(rows, 2, "t")], seed=0)
        settings = {"lr": 1.0, "initial_accumulator_value": 3.0}
        if sharded:
            return (model := de.shard(model)), de.optim.Adagrad(model, **settings)
        return model, torch.optim.Adagrad(model.parameters(), **settings)

    de.save(tmp_path, *build(4))
    de.load(tmp_path, *(job := build(6)), resize=True)
    before = de.read_rows(job[0], "t", [5])
    job[0](one_hot(t=[5])).values().sum().backward()
    job[1].step()
    torch.testing.assert_close(de.read_rows(job[0], "t", [5]), before - 1 / (3 + 1) ** 0.5)
