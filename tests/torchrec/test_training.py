"""Outputs, per-id weight gradients and updated tables equal TorchRec's."""

from functools import cache

import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training_common import generate_vbe_metadata
from hypothesis import given
from hypothesis import strategies as st

import distembed as de
from tests.torchrec import parallel, scenario
from tests.torchrec.scenario import FORMS, SETTINGS

KINDS = {
    1: ["table_wise"],
    2: ["row_wise", "column_wise", "table_wise", "data_parallel"],
    3: ["column_wise", "grid_shard", "data_parallel", "row_wise"],
}
CASES = [(form, rule) for form in FORMS for rule in SETTINGS]
# On a variable batch FBGEMM refuses plain Adagrad, and on a CPU also SUM and MEAN tables together.
FUSED_CASES = [case for case in CASES if case[0] != "variable" and case != ("variable_weighted", "Adagrad")]


@cache
def train_unsharded(form, rule, library=torchrec, batches=torchrec):
    model = scenario.collection(library, FORMS[form])
    optimizer = parallel.OPTIMIZERS[rule](model.parameters(), **SETTINGS[rule])
    return scenario.train(batches, FORMS[form], model, optimizer) | {"tables": model.state_dict()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("batches", [de, torchrec], ids=["our_batches", "their_batches"])
@pytest.mark.parametrize(("form", "rule"), CASES)
def test_unsharded(form, rule, batches):
    found, expected = train_unsharded(form, rule, de, batches), train_unsharded(form, rule)
    assert list(found["outputs"]) == list(expected["outputs"])
    assert_same(found, expected)


@pytest.mark.parametrize("world", KINDS)
@pytest.mark.parametrize(("form", "rule"), CASES)
def test_sharded(ranks, form, rule, world):
    found = scenario.merged(ranks(world, scenario.train_sharded, form, rule, KINDS[world]))
    assert_same(found, train_unsharded(form, rule))


@pytest.mark.parametrize(("form", "rule"), FUSED_CASES)
def test_beside_distributed_model_parallel(ranks, form, rule):
    expected = scenario.merged(ranks(2, parallel.train, form, rule))
    found = scenario.merged(ranks(2, scenario.train_sharded, form, rule, ["table_wise"]))
    assert_same(found | {"gradient": None}, expected)  # TorchRec's id exchange cuts the weights' gradient


@given(st.integers(1, 6), st.integers(1, 5), st.data())
def test_variable_batch_metadata(features, world, data):
    def lists(elements, size):
        return st.lists(elements, min_size=size, max_size=size)

    sizes = data.draw(lists(lists(st.integers(0, 300), world), features))
    dims = data.draw(lists(st.integers(1, 1025), features))
    offsets = torch.zeros(sum(map(sum, sizes)) + 1, dtype=torch.long)
    expected = generate_vbe_metadata(offsets, sizes, PoolingMode.SUM, torch.tensor(dims), torch.device("cpu"))
    found = de.ops.generate_vbe_metadata(sizes, dims)
    for name in ("B_offsets", "B_offsets_rank_per_feature", "output_offsets_feature_rank"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), msg=name)
    for name in ("max_B", "max_B_feature_rank", "output_size"):
        assert getattr(found, name) == getattr(expected, name), name
    per_bag = torch.ops.fbgemm.generate_vbe_metadata(
        expected.B_offsets,
        expected.B_offsets_rank_per_feature,
        expected.output_offsets_feature_rank,
        torch.tensor([0, *dims]).cumsum(0).int(),
        -1,
        False,
        expected.max_B_feature_rank,
        26,
        len(offsets) - 1,
    )
    torch.testing.assert_close((found.row_output_offsets, found.b_t_map), per_bag)
