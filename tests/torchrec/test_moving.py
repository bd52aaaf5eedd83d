"""A TorchRec model, its configs and its weights move over."""

import copy
import dataclasses
import subprocess
import sys
from functools import partial

import pytest
import torch
import torchrec
from torch import nn
from torchrec.models.dlrm import DLRM
from torchrec.modules.embedding_configs import EmbeddingTableConfig
from torchrec.modules.feature_processor_ import FeatureProcessor
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import distembed as de
from distembed.tables import adopt
from tests.torchrec import parallel, scenario
from tests.torchrec.scenario import FORMS


def bags(name="t", device=None, weighted=False, **settings):
    return torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(5, 4, name, **settings)], weighted, device
    )


def sequences(name="t", **arguments):
    return torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(5, 4, name)], **arguments)


def ids(*values):
    return torchrec.KeyedJaggedTensor(["t"], torch.tensor(values), lengths=torch.tensor([len(values)]))


def test_a_config_is_copied_into_our_class():
    theirs = torchrec.EmbeddingBagConfig(
        9, 4, "t", torchrec.DataType.FP16, weight_init_max=2.0, pooling=torchrec.PoolingType.MEAN
    )
    ours = de.EmbeddingBagConfig(9, 4, "t", de.DataType.FP16, ["t"], 2.0, pooling=de.PoolingType.MEAN)
    assert adopt(theirs) == ours == adopt(ours)
    assert (ours.get_weight_init_min(), ours.init_fn) == (theirs.get_weight_init_min(), None)
    assert theirs.feature_names == []
    assert adopt(ours).feature_names is not ours.feature_names
    assert adopt(torchrec.EmbeddingConfig(9, 4, "t")) == de.EmbeddingConfig(9, 4, "t", feature_names=["t"])


@pytest.mark.parametrize("init_fn", [nn.init.ones_, partial(nn.init.uniform_, a=3.0, b=4.0)])
def test_a_custom_init_fn_is_kept(init_fn):
    assert adopt(torchrec.EmbeddingConfig(9, 4, "t", init_fn=init_fn)).init_fn is init_fn


@pytest.mark.parametrize(
    "setting",
    [
        {"num_embeddings_post_pruning": 3},
        {"need_pos": True},
        {"input_dim": 2},
        {"total_num_buckets": 2},
        {"use_virtual_table": True},
        {"virtual_table_eviction_policy": torchrec.modules.embedding_configs.NoEvictionPolicy()},
        {"enable_embedding_update": True},
        {"stash_weights": True},
    ],
)
def test_an_unsupported_setting_raises(setting):
    message = f"table 't': {next(iter(setting))}=.* is not supported"
    with pytest.raises(ValueError, match=message):
        de.EmbeddingBagConfig(5, 4, "t", **setting)
    with pytest.raises(ValueError, match=message):
        de.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(5, 4, "t", **setting)])
    with pytest.raises(ValueError, match=message):
        de.from_torchrec(bags(**setting))


def test_only_torchrecs_extra_fields_must_keep_their_defaults():
    @dataclasses.dataclass
    class Owned(torchrec.EmbeddingConfig):
        team: str = ""

    assert adopt(Owned(5, 4, "t", team="ads")).name == "t"
    with pytest.raises(ValueError, match="has_feature_processor=True is not supported"):
        adopt(EmbeddingTableConfig(5, 4, "t", has_feature_processor=True))
    with pytest.raises(ValueError, match="pooling is NONE"):
        adopt(torchrec.EmbeddingBagConfig(5, 4, "t", pooling=torchrec.PoolingType.NONE))
    with pytest.raises(TypeError, match="expected an EmbeddingBagConfig"):
        adopt({"name": "t"})


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_converted_model_trains_on_with_its_optimizer(form):
    results = []
    for convert in (de.from_torchrec, lambda model: model):
        model = nn.Sequential(scenario.collection(torchrec, form))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scenario.train(torchrec, form, model, optimizer)
        model = convert(model)
        results.append((scenario.train(torchrec, form, model, optimizer), model.state_dict(), type(model[0])))
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=1e-5, atol=1e-5)
    assert results[0][2] is (de.EmbeddingCollection if form.sequence else de.EmbeddingBagCollection)


def test_settings_and_repeated_modules_are_kept():
    twice = sequences(need_indices=True).eval()
    model = de.from_torchrec(nn.ModuleList([twice, twice]))
    assert model[0] is model[1] and not model[0].training
    assert model[0](ids(3, 1))["t"].weights().tolist() == [3, 1]


def test_frozen_and_tied_tables_stay_so_when_sharded():
    model = nn.ModuleList([bags(), sequences(), bags("frozen", feature_names=["t"]).requires_grad_(False)])
    model[1].embeddings["t"].weight = model[0].embedding_bags["t"].weight
    expected = copy.deepcopy(model)
    found = de.shard(de.from_torchrec(model), device=torch.device("cpu"))
    for each, optimizer in [
        (found, de.optim.SGD(found, 0.5)),
        (expected, torch.optim.SGD(expected.parameters(), 0.5)),
    ]:
        outputs = [each[0](ids(1, 2)), each[1](ids(2, 3))["t"], each[2](ids(0))]
        sum(output.values().sum() for output in outputs).backward()
        optimizer.step()
    torch.testing.assert_close(de.full_state_dict(found), dict(expected.state_dict()))


def test_a_tie_between_two_names_is_never_lost():
    model = nn.ModuleList([bags("a"), bags("b")])
    model[1].embedding_bags["b"].weight = model[0].embedding_bags["a"].weight
    assert len(list(de.from_torchrec(model).parameters())) == 1
    with pytest.raises(de.PlanError, match="share a weight"):
        de.shard(model)


def test_a_custom_init_fn_runs_again_only_on_reset():
    theirs = bags(init_fn=nn.init.ones_)
    nn.init.zeros_(theirs.embedding_bags["t"].weight)
    ours = de.from_torchrec(theirs)
    assert ours(ids(0)).values().sum() == 0
    ours.reset_parameters()
    assert ours(ids(0)).values().sum() == 4


def test_meta_tables_get_torchrecs_range_when_sharded():
    theirs = bags(
        device=torch.device("meta"), data_type=torchrec.DataType.BF16, weight_init_min=2, weight_init_max=3
    )
    (weight,) = de.full_state_dict(de.shard(de.from_torchrec(theirs))).values()
    assert 2 <= weight.min() < weight.max() <= 3
    assert weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: bags(data_type=torchrec.DataType.BF16), torch.float16),
        (lambda: bags().bfloat16(), torch.bfloat16),
        (lambda: bags(init_fn=nn.init.normal_), torch.float32),
    ],
)
def test_weights_are_kept_bit_for_bit(make, dtype):
    theirs = make()
    expected = copy.deepcopy(dict(theirs.state_dict()))
    ours = de.from_torchrec(theirs)
    assert ours.embedding_bag_configs()[0].dtype == dtype
    torch.testing.assert_close(de.full_state_dict(de.shard(ours)), expected, rtol=0, atol=0)


def changed(change):
    collection = bags()
    change(collection, collection.embedding_bags["t"])
    return collection


class Subclass(torchrec.EmbeddingBagCollection):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bags(data_type=torchrec.DataType.INT8), "INT8 cannot be trained"),
        (lambda: bags().double(), "float64"),
        (lambda: bags(device=torch.device("meta"), init_fn=nn.init.eye_), "init_fn"),
        (lambda: changed(lambda _, table: setattr(table, "padding_idx", 0)), "padding_idx=0"),
        (
            lambda: changed(lambda _, table: setattr(table, "weight", nn.Parameter(torch.ones(6, 4)))),
            r"\(6, 4\)",
        ),
        (lambda: changed(lambda module, _: module.register_forward_hook(print)), "hooks"),
        (
            lambda: changed(
                lambda _, table: apply_optimizer_in_backward(torch.optim.SGD, [table.weight], {"lr": 1})
            ),
            "in_backward=True",
        ),
        (lambda: Subclass(bags().embedding_bag_configs()), "1: Subclass is not supported"),
        (
            lambda: FeatureProcessedEmbeddingBagCollection(bags(weighted=True), {"t": FeatureProcessor()}),
            "feature processors",
        ),
        (
            lambda: FusedEmbeddingBagCollection(bags().embedding_bag_configs(), torch.optim.SGD, {"lr": 1}),
            "distembed.optim",
        ),
        (
            lambda: torchrec.quant.EmbeddingBagCollection(
                bags().embedding_bag_configs(), False, torch.device("cpu")
            ),
            "quantize",
        ),
    ],
)
def test_what_cannot_be_kept_raises_and_changes_nothing(make, message):
    model = nn.ModuleList([bags("fine"), make()])
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        de.from_torchrec(model)
    assert list(model.modules()) == before


def dlrm(library):
    tables = [library.EmbeddingBagConfig(23, 8, "goods", feature_names=["item", "history"])]
    tables += [library.EmbeddingBagConfig(9, 8, name) for name in ("user", "tag")]
    torch.manual_seed(0)
    return DLRM(library.EmbeddingBagCollection(tables), 3, [16, 8], [16, 1])


def test_torchrecs_dlrm_has_the_same_losses_on_our_tables(ranks):
    theirs, built_on_ours = dlrm(torchrec), dlrm(de)
    built_on_ours.load_state_dict(theirs.state_dict())
    converted = de.from_torchrec(copy.deepcopy(theirs))
    sharded = ranks(2, parallel.train_dlrm, theirs)
    expected = parallel.dlrm_losses(theirs)
    assert expected[-1] < 0.5 * expected[0]
    for model in (built_on_ours, converted):
        torch.testing.assert_close(parallel.dlrm_losses(model), expected)
    torch.testing.assert_close(sum(sharded) / 2, expected)


@pytest.mark.parametrize("form", ["pooled", "sequence"])
def test_state_dicts_move_both_ways(form):
    theirs = scenario.collection(torchrec, FORMS[form])
    expected = copy.deepcopy(dict(theirs.state_dict()))
    kind = de.EmbeddingCollection if FORMS[form].sequence else de.EmbeddingBagCollection
    ours = de.shard(kind(scenario.tables(torchrec, FORMS[form]), device="meta"))
    de.load_full_state_dict(ours, theirs.state_dict())
    theirs.load_state_dict({key: torch.zeros_like(weight) for key, weight in expected.items()})
    theirs.load_state_dict(de.full_state_dict(ours))
    torch.testing.assert_close(dict(theirs.state_dict()), expected, rtol=0, atol=0)


def test_sharded_checkpoints_move_both_ways(ranks, tmp_path):
    saved = ranks(2, parallel.save, tmp_path / "theirs")[0]
    loaded, trained = ranks(3, scenario.train_on_checkpoint, tmp_path / "theirs", tmp_path / "ours")[0]
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert not any(trained[key].equal(saved[key]) for key in saved if key.startswith("sparse"))
    torch.testing.assert_close(ranks(2, parallel.load, tmp_path / "ours")[0], trained, rtol=0, atol=0)


def test_a_sharded_torchrec_model_is_refused(ranks):
    assert all("before it is sharded" in message for message in ranks(2, parallel.convert_sharded))


def test_a_plain_run_imports_neither_torchrec_nor_omegaconf():
    code = (
        "import sys, distembed as de; de.flags.value('backend'); "
        "de.from_torchrec(de.EmbeddingBagCollection([de.EmbeddingBagConfig(3, 2, 't')], device='meta')); "
        "sys.exit(any(name in sys.modules for name in ('torchrec', 'fbgemm_gpu', 'omegaconf')))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_collection_with_no_tables_stays_beside_those_that_move():
    empty = torchrec.EmbeddingBagCollection([]), torchrec.EmbeddingCollection([])
    model = nn.ModuleList([*empty, theirs := bags(feature_names=["t"])])
    batch = torchrec.KeyedJaggedTensor(["t"], torch.tensor([1, 4]), lengths=torch.tensor([2]))
    expected = theirs(batch).values()
    model = de.shard(de.from_torchrec(model), device="cpu")
    assert tuple(model[:2]) == empty and model[1](batch) == {}
    torch.testing.assert_close(model[2](batch).values(), expected)
