"""`quantize` and `shard_for_inference`, against float collections that hold the dequantised rows."""

import copy
import io

import pytest
import torch
from torch import nn

import distembed as de
from distembed.inference import encoding
from tests.support.serving import ROWS, Dlrm, bag_configs, bags, batch, masks, rounded, sequences, tensors

TYPES = de.DataType
MIXED = {"users": TYPES.INT4, "items": TYPES.INT2, "tags": TYPES.NFP8, "tastes": TYPES.INT8}
KINDS = ["table_wise", "row_wise", "column_wise", "grid_shard", "data_parallel"]


@torch.no_grad()
def dequantised(collection, types, keep=None):
    twin = copy.deepcopy(collection)
    for name, table in twin.tables.items():
        table.weight.copy_(rounded(table.weight, types[name] if isinstance(types, dict) else types))
        if name in (keep or {}):
            table.weight[~keep[name]] = 0
    return twin


def assert_same(model, expected, features):
    result = tensors(model(features.to(model.device)))
    torch.testing.assert_close(result, tensors(expected(features)), check_device=False)


def variable_batch(weighted=False):
    plain, strides = batch(3, weighted=weighted).to_dict(), {"user": 1, "item": 3, "history": 2, "tag": 3}
    counts = {key: int(plain[key].lengths()[:size].sum()) for key, size in strides.items()}
    return de.KeyedJaggedTensor(
        list(strides),
        torch.cat([plain[key].values()[:n] for key, n in counts.items()]),
        torch.cat([plain[key].weights()[:n] for key, n in counts.items()]) if weighted else None,
        torch.cat([plain[key].lengths()[:size] for key, size in strides.items()]),
        stride_per_key_per_rank=[[size] for size in strides.values()],
        inverse_indices=(list(strides), torch.stack([torch.arange(5) % size for size in strides.values()])),
    )


@pytest.mark.parametrize("data_type", TYPES)
@pytest.mark.parametrize("remap", ["array", "hash"])
def test_a_pruned_id_adds_zero_in_every_format_and_still_counts_in_a_mean(data_type, remap):
    model = bags()
    small = de.quantize(model, data_type, keep=masks(), remap=remap)
    assert_same(small, dequantised(model, data_type, masks()), batch(9))


@pytest.mark.parametrize("kind", ["pooled", "weighted", "sequence"])
def test_mixed_formats_for_every_kind_of_lookup(backend, kind):
    weighted = kind == "weighted"
    model = sequences() if kind == "sequence" else bags(weighted)
    small, expected = de.quantize(model, MIXED, keep=masks()).to(backend), dequantised(model, MIXED, masks())
    assert_same(
        small, expected, batch(3, weighted=weighted, keys=("extra", "tag", "history", "user", "item"))
    )
    assert_same(small, expected, variable_batch(weighted))
    assert_same(small, expected, batch(2, longest=0, weighted=weighted))
    assert_same(small, expected, batch(0, weighted=weighted))


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("remap", ["array", "hash"])
def test_pruned_means_equal_fbgemms(bits, remap):
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(40, 16, "item", pooling=de.PoolingType.MEAN)])
    keep, features = masks()["items"], batch(50, keys=["item"])
    peer = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("item", 20, 16, SparseType(f"int{bits}"), EmbeddingLocation.HOST)],
        index_remapping=[torch.where(keep, keep.cumsum(0) - 1, -1).int()],
        use_array_for_index_remapping=remap == "array",
        pooling_mode=PoolingMode.MEAN,
        output_dtype=SparseType.FP32,
        device="cpu",
    )
    peer.initialize_weights()
    packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(
        model.tables["item"].weight[keep].detach(), bits
    )
    for target, part in zip(peer.split_embedding_weights()[0], (packed[:, :-4], packed[:, -4:]), strict=True):
        target.copy_(part)
    small = de.quantize(model, TYPES[f"INT{bits}"], keep={"item": keep}, remap=remap)
    torch.testing.assert_close(
        small(features).values(), peer(features.values().int(), features.offsets().int())
    )


@pytest.mark.parametrize("remap", ["array", "hash"])
def test_a_table_may_lose_every_row(remap):
    model, keep = bags(), {"items": torch.zeros(40, dtype=torch.bool)}
    assert_same(de.quantize(model, MIXED, keep=keep, remap=remap), dequantised(model, MIXED, keep), batch(4))


@pytest.mark.parametrize("keep", [None, masks()])
@pytest.mark.parametrize("bad", [23, -1, 2**32 + 2])
def test_a_bad_id_is_named_and_the_next_batch_works(keep, bad):
    small, features = de.shard_for_inference(de.quantize(bags(), MIXED, keep=keep), ["cpu"] * 2), batch(4)
    before = small(features).values()
    broken = de.KeyedJaggedTensor(features.keys(), features.values().clone(), lengths=features.lengths())
    broken.values()[0] = bad
    with pytest.raises(de.InputError, match=f"'user': id {bad} .* 'users'"):
        small(broken)
    with pytest.raises(de.InputError, match="lengths add up"):
        small(de.KeyedJaggedTensor(features.keys(), features.values()[1:], lengths=features.lengths()))
    assert torch.equal(small(features).values(), before)


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize("build", [bags, sequences])
def test_one_quantised_model_is_the_same_on_any_devices(devices, kind, build):
    small = de.quantize(build(), MIXED, keep=masks())
    plan = kind and de.plan(small, de.Topology(devices, min(devices, 2)), sharding=dict.fromkeys(MIXED, kind))
    spread = de.shard_for_inference(small, ["cpu"] * devices, plan)
    for features in batch(7), variable_batch():
        assert_same(spread, small, features)
    gathered = de.shard_for_inference(spread, ["cpu"])
    assert_same(gathered, small, batch(7))


def test_cuts_inside_a_byte_change_no_value(backend):
    small = de.quantize(sequences(), MIXED, keep=masks(), remap="hash")
    grids = dict.fromkeys(MIXED, de.Grid([2], [3], [[0, 1], [1, 0]]))
    spread = de.shard_for_inference(small, [backend] * 2, de.plan(small, de.Topology(2), sharding=grids))
    with de.flags.override(backend="numba"):
        expected = tensors(small(batch(2)))
    torch.testing.assert_close(tensors(spread(batch(2).to(backend))), expected, check_device=False)


def test_tables_go_to_their_devices_and_the_rest_to_the_first():
    spread = de.shard_for_inference(Dlrm(), ["meta", "cpu"])
    assert spread.top.weight.is_meta
    assert {tensor.device.type for tensor in spread.sparse.state_dict().values()} == {"meta", "cpu"}
    shapes = de.shard_for_inference(Dlrm(), ["meta", "meta"])(torch.ones(5, 3, device="meta"), batch(5))
    assert shapes.shape == (5,)


def test_a_table_too_large_for_its_share_is_cut_by_rows(monkeypatch):
    monkeypatch.setattr("distembed.inference.sharding._SMALL_BYTES", 0)
    small = de.quantize(bags(), {"users": TYPES.INT4}, keep=masks())
    spread = de.shard_for_inference(small, ["cpu"] * 4)
    assert [len(shards) for _, _, shards in spread.banks[0].blocks_of("items")] == [4]
    assert_same(spread, small, batch(5))


def test_a_plan_that_does_not_suit_is_refused():
    model = bags()
    with pytest.raises(de.PlanError, match="for 2 ranks, expected 3"):
        de.shard_for_inference(model, ["cpu"] * 3, de.plan(model, de.Topology(2)))
    with pytest.raises(de.PlanError, match=r"'items' is .* in the model but absent in the plan"):
        de.shard_for_inference(model, ["cpu"], de.plan(de.EmbeddingBagCollection(bag_configs()[:1])))
    with pytest.raises(de.PlanError, match="'items' rests in Host"):
        de.shard_for_inference(model, ["cpu"], de.plan(model, storage={"items": de.Host(cache_rows=40)}))
    with pytest.raises(de.PlanError, match="list of at least one device"):
        de.shard_for_inference(model, "cpu")


def quantise_sharded(group, kind):
    torch.manual_seed(0)
    model = Dlrm(device="meta")
    plan = de.plan(model, de.Topology(2), sharding=dict.fromkeys(MIXED, kind))
    wrapped = nn.parallel.DistributedDataParallel(de.shard(model, plan, group=group), process_group=group)
    return de.quantize(wrapped, MIXED, keep=masks()).state_dict()


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_every_rank_of_a_sharded_model_gets_the_same_copy(ranks, kind):
    torch.manual_seed(0)
    expected = de.quantize(Dlrm(device="cpu"), MIXED, keep=masks()).state_dict()
    for state in ranks(2, quantise_sharded, kind):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_rows_are_read_through_a_storage_tier(tmp_path):
    tiers = {"items": de.SSD(tmp_path, cache_rows=32), "users": de.Host(cache_rows=16)}
    model = de.shard(bags(device="meta"), de.plan(bags(device="meta"), storage=tiers))
    torch.testing.assert_close(de.quantize(model).state_dict(), de.quantize(bags()).state_dict())


def test_rows_are_read_in_bounded_chunks(monkeypatch):
    whole, sizes = de.quantize(bags(), MIXED, keep=masks()), []
    encode = encoding.formats.encode
    monkeypatch.setattr(encoding, "CHUNK_ELEMENTS", 50)
    monkeypatch.setattr(
        encoding.formats, "encode", lambda rows, form: sizes.append(rows.numel()) or encode(rows, form)
    )
    chunked = de.shard_for_inference(de.quantize(bags(), MIXED, keep=masks()), ["cpu"])
    assert max(sizes) <= 50
    assert torch.equal(chunked(batch(6)).values(), whole(batch(6)).values())


def test_a_tied_table_is_stored_once():
    model = nn.ModuleList([bags(), sequences()])
    with pytest.raises(ValueError, match="two tables are named 'users'"):
        de.quantize(model)
    de.share_tables(*model)
    small = de.quantize(model, MIXED, keep=masks())
    assert {t.data_ptr() for t in small[0].state_dict().values()} == {
        t.data_ptr() for t in small[1].state_dict().values()
    }
    for ours, original in zip(small, model, strict=True):
        assert_same(ours, dequantised(original, MIXED, masks()), batch(3))


def test_the_copy_is_frozen_and_leaves_the_model_alone():
    model = Dlrm()
    before, arguments = copy.deepcopy(model.state_dict()), (torch.ones(4, 3), batch(4))
    small = de.quantize(model, MIXED)
    assert not small.training and not small(*arguments).requires_grad
    small.top.weight.zero_()
    torch.testing.assert_close(model.state_dict(), before)
    assert model.training and model(*arguments).requires_grad


def test_the_copy_survives_casts_pickling_and_its_state_dict():
    small, features = de.quantize(bags(), MIXED, keep=masks()), batch(4)
    torch.save(small, file := io.BytesIO())
    other = de.quantize(de.EmbeddingBagCollection(bag_configs(), seed=2), MIXED, keep=masks())
    other.load_state_dict(small.state_dict())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(small).bfloat16(), other, loaded:
        assert torch.equal(twin(features).values(), small(features).values())


def test_a_state_of_the_same_size_but_another_layout_is_refused():
    small, features = de.quantize(bags(), TYPES.FP16), batch(4)
    before = small(features).values()
    with pytest.raises(RuntimeError, match="other tables, formats"):
        small.load_state_dict(de.quantize(bags(), TYPES.BF16).state_dict())
    assert torch.equal(small(features).values(), before)


def test_a_table_that_was_widened_after_it_was_built_is_not_narrowed_again():
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(40, 16, "item", TYPES.BF16)]).float()
    nn.init.normal_(model.tables["item"].weight)
    assert_same(de.shard_for_inference(model, ["cpu"]), model, batch(4))


def test_a_compiled_copy_takes_a_variable_batch():
    small, features = de.quantize(bags()), variable_batch()
    assert torch.equal(torch.compile(small, backend="eager")(features).values(), small(features).values())


def test_hooks_are_kept_and_an_overridden_forward_is_refused():
    model = bags()
    model.register_forward_hook(lambda module, arguments, result: result.values().shape)
    assert de.quantize(model)(batch(2)) == (2, 61)

    class Doubled(de.EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    with pytest.raises(TypeError, match="Doubled overrides forward"):
        de.quantize(Doubled(bag_configs()))


def test_fp8_saturates():
    model = de.EmbeddingCollection(
        [de.EmbeddingConfig(1, 16, "user", weight_init_min=900, weight_init_max=999)]
    )
    features = de.KeyedJaggedTensor(["user"], torch.tensor([0]), lengths=torch.tensor([1]))
    assert de.quantize(model, TYPES.NFP8)(features)["user"].values().tolist() == [[448] * 16]


@pytest.mark.parametrize(
    ("data_type", "value"), [("INT8", torch.nan), ("INT4", 1e9), ("FP16", 1e9), ("NFP8", torch.inf)]
)
def test_a_value_that_the_format_cannot_hold_is_named_unless_it_is_pruned(data_type, value):
    model = bags()
    model.tables["items"].weight.data[7, 2] = value
    with pytest.raises(ValueError, match="table 'items': row 7"):
        de.quantize(model, TYPES[data_type])
    assert de.quantize(model, TYPES[data_type], keep=masks())(batch(9)).values().isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": {"itms": TYPES.INT4}}, "dtype names table 'itms'"),
        ({"dtype": torch.int8}, "is not one of"),
        ({"keep": {"item": torch.ones(40, dtype=torch.bool)}}, "keep names table 'item'"),
        ({"keep": {"items": torch.ones(39, dtype=torch.bool)}}, "each of its 40 rows"),
        ({"keep": {"items": torch.arange(ROWS["item"])}}, "expected a boolean"),
        ({"keep": 0.5}, "keep is a float"),
        ({"remap": "tree"}, "remap is 'tree'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        de.quantize(bags(), **options)


def test_a_model_with_no_values_to_quantise_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        de.quantize(bags(device="meta"))
    with pytest.raises(ValueError, match="quantised already"):
        de.quantize(de.quantize(bags()))
