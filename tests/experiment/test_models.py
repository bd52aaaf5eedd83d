from itertools import combinations

import pytest
import torch

import distembed as de
from distembed.experiment.config import ModelConfig, load_config
from distembed.experiment.models import CrossNetwork, PairwiseDots, build_model


def test_dlrm_takes_each_pairs_dot_product_once():
    vectors = torch.randn(5, 4, 3)
    pairs = sorted(combinations(range(4), 2), key=lambda pair: pair[::-1])
    dots = torch.stack([(vectors[:, a] * vectors[:, b]).sum(1) for a, b in pairs], dim=1)
    torch.testing.assert_close(PairwiseDots(4, 3)(vectors), torch.cat([vectors[:, 0], dots], dim=1))


def test_the_cross_network_equals_torchrecs():
    theirs = pytest.importorskip("torchrec.modules.crossnet").LowRankCrossNet(12, num_layers=3, low_rank=2)
    ours = CrossNetwork(12, layers=3, rank=2)
    for (down, up), v, w, bias in zip(
        ours.layers, theirs.V_kernels, theirs.W_kernels, theirs.bias, strict=True
    ):
        v.data, w.data, bias.data = down.weight.data, up.weight.data, up.bias.data
    vectors = torch.randn(5, 4, 3)
    torch.testing.assert_close(ours(vectors), theirs(vectors.flatten(1)))


def test_mlperf_has_the_published_sizes_and_allocates_no_table():
    config = load_config("mlperf-dcnv2")
    rows = {f"C{index}": count for index, count in enumerate(config.data.generated.rows)}
    model = build_model(config.model, rows, 13)
    assert (sum(rows.values()), sum(config.data.generated.ids_per_sample)) == (204_184_588, 214)
    assert all(parameter.is_meta for parameter in model.sparse.parameters())
    layers = [tuple(module.weight.shape) for module in model.modules() if isinstance(module, torch.nn.Linear)]
    bottom, cross = [(512, 13), (256, 512), (128, 256)], [(512, 3456), (3456, 512)] * 3
    assert layers == [*bottom, *cross, (1024, 3456), (1024, 1024), (512, 1024), (256, 512), (1, 256)]


def test_a_column_may_have_the_name_of_anothers_linear_table():
    model = build_model(ModelConfig(), {"a": 9, "a_linear": 9}, 0)
    assert list(model.sparse.tables) == ["a", "a_linear", "a_linear_", "a_linear_linear_"]


def inputs(keys, rows, dense):
    lengths = torch.randint(3, (len(keys) * rows,))
    values = torch.randint(9, (int(lengths.sum()),))
    return torch.randn(rows, dense), de.KeyedJaggedTensor(keys=keys, values=values, lengths=lengths)


@pytest.mark.parametrize(
    ("name", "keys", "dense"), [("dlrm", ["a"], 0), ("dlrm", ["a", "b"], 2), ("dcn", ["a", "b"], 0)]
)
def test_a_model_exports_with_a_dynamic_batch(tmp_path, name, keys, dense):
    model = de.shard(build_model(ModelConfig(name=name), dict.fromkeys(keys, 9), dense), device="cpu").eval()
    de.export(model, inputs(keys, 4, dense), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    for rows in (1, 7):
        numbers, ids = inputs(keys, rows, dense)
        with torch.no_grad():
            torch.testing.assert_close(program(numbers, (ids.values(), ids.lengths())), model(numbers, ids))
