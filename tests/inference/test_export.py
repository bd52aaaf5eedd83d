"""`export`: what a file computes, where it loads, and what it refuses."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import distembed as de
from tests.support.serving import (
    WITH_TORCH_ALONE,
    Dlrm,
    bags,
    batch,
    exported,
    masks,
    plain,
    sequences,
    tensors,
)

TYPES = de.DataType
MIXED = {"users": TYPES.INT2, "items": TYPES.BF16, "tags": TYPES.NFP8, "tastes": TYPES.INT8}
SHAPES = [(1, 4), (7, 4), (1000, 4), (3, 0), (1, 0), (0, 0)]  # batch size and longest bag


def bad_batches():
    """Of one bag per key; the first table has 23 rows."""
    ones = torch.ones(4, dtype=torch.int64)
    wrong_ids = [(torch.tensor([bad, 0, 0, 0]), ones) for bad in (23, -1, 2**32 + 2)]
    return [*wrong_ids, *((ones * 0, torch.tensor(n)) for n in ([1, 1, 1, 0], [1, 1, 1, 2], [2, -1, 2, 1]))]


def two_by_two(model):
    return de.plan(model, de.Topology(2), sharding=dict.fromkeys(MIXED, de.Grid([2], [3], [[0, 1], [1, 0]])))


@pytest.mark.parametrize("remap", ["array", pytest.param("hash", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["uncompiled", pytest.param("compiled too", marks=pytest.mark.slow)])
def test_a_portable_int4_pruned_dlrm_runs_with_torch_alone(tmp_path, remap, form):
    small = de.quantize(Dlrm(), TYPES.INT4, keep=masks(), remap=remap)
    de.export(small, (torch.randn(4, 3), batch(4)), tmp_path / "model.pt2")
    inputs = [(torch.randn(size, 3), batch(size, longest)) for size, longest in SHAPES]
    good = [((dense, plain(sparse)), small(dense, sparse)) for dense, sparse in inputs]
    torch.save((good, [(torch.ones(1, 3), sparse) for sparse in bad_batches()]), tmp_path / "cases.pt")
    done = subprocess.run(
        [sys.executable, "-c", WITH_TORCH_ALONE, form], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("kind", "portable"),
    [
        ("weighted", True),
        ("sequence", False),
        pytest.param("weighted", False, marks=pytest.mark.slow),
        pytest.param("sequence", True, marks=pytest.mark.slow),
    ],
)
def test_a_multi_device_program_matches_eager_and_refuses_bad_batches(tmp_path, portable, kind):
    weighted = kind == "weighted"
    small = de.quantize(bags(True) if weighted else sequences(), MIXED, keep=masks(), remap="hash")
    spread = de.shard_for_inference(small, ["cpu", "cpu"], two_by_two(small))
    program = exported(spread, (batch(1, 1, weighted),), tmp_path, portable)
    assert ("distembed.merge_pooled_embeddings" in str(program.graph)) != portable
    module = program.module()
    for size, longest in SHAPES:
        features = batch(size, longest, weighted)
        torch.testing.assert_close(module(plain(features)), tensors(small(features)))
    for sparse in bad_batches():
        with pytest.raises(RuntimeError, match=r"outside .*table|lengths are negative"):
            module((*sparse, torch.ones(4)) if weighted else sparse)


def test_an_example_of_one_sample_and_no_ids_serves_any_batch(tmp_path):
    model, arguments = de.quantize(Dlrm()), (torch.ones(5, 3), batch(5))
    module = exported(model, (torch.ones(1, 3), batch(1, longest=0)), tmp_path, portable=False).module()
    torch.testing.assert_close(module(arguments[0], plain(arguments[1])), model(*arguments))
    with pytest.raises((AssertionError, RuntimeError)):
        module(torch.ones(4, 3), plain(arguments[1]))


@pytest.mark.parametrize("devices", [["cpu", "meta"], ["meta", "meta"]])
def test_a_fast_export_on_meta_devices_holds_the_merge_op(tmp_path, devices):
    spread = de.shard_for_inference(de.quantize(Dlrm()), devices)
    program = exported(spread, (torch.ones(4, 3), batch(4)), tmp_path, portable=False)
    (merge,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.distembed.merge_pooled_embeddings.default
    )
    assert isinstance(merge.meta["val"].shape[0], torch.SymInt)
    assert merge.meta["val"].device.type == devices[0]


@pytest.mark.parametrize("portable", [True, False])
def test_a_float_sharded_model_exports_with_its_key_order_on_record(tmp_path, portable):
    model, keys = de.shard(bags(device="meta")), ["tag", "extra", "user", "history", "item"]
    de.export(model, (batch(4, keys=keys),), tmp_path / "model.pt2", portable=portable)
    files, features = {"distembed.json": ""}, batch(6, keys=keys)
    module = torch.export.load(tmp_path / "model.pt2", extra_files=files).module()
    with torch.no_grad():
        torch.testing.assert_close(module(plain(features)), model(features).values())
    record = {"version": 1, "portable": portable, "batches": {"[0]": {"keys": keys, "weighted": False}}}
    assert json.loads(files["distembed.json"]) == record


def test_torchrecs_batch_is_an_example_like_ours_and_folders_are_made(tmp_path):
    import torchrec

    model, features = de.EmbeddingBagCollection([de.EmbeddingBagConfig(5, 16, "tag")]), batch(3, keys=["tag"])
    example = torchrec.KeyedJaggedTensor(["tag"], torch.tensor([1, 2]), offsets=torch.tensor([0, 1, 2]))
    module = exported(model, (example,), tmp_path / "new", portable=True).module()
    torch.testing.assert_close(module(plain(features)), model(features).values())


def test_the_file_holds_a_tied_table_once_and_none_of_the_examples_ids(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.pooled = de.EmbeddingBagCollection([de.EmbeddingBagConfig(60_000, 16, "item")])
            self.sequence = de.EmbeddingCollection([de.EmbeddingConfig(60_000, 16, "item")])
            de.share_tables(self.pooled, self.sequence)

        def forward(self, inputs):
            return self.pooled(inputs["ids"]), self.sequence(inputs["ids"])

    ids = torch.arange(10**6)[:3]
    example = {"ids": de.KeyedJaggedTensor(["item"], ids, lengths=torch.tensor([1, 2]))}
    de.export(de.quantize(Both()), (example,), tmp_path / "model.pt2")
    assert 1.2e6 < (tmp_path / "model.pt2").stat().st_size < 1.4e6
    ((kept,), _) = torch.export.load(tmp_path / "model.pt2").example_inputs
    assert [each.tolist() for each in kept["ids"]] == [[0, 0, 0], [1, 2]]


def test_what_cannot_be_exported_is_refused_and_the_old_file_stays(tmp_path, monkeypatch):
    (path := tmp_path / "model.pt2").write_text("old")
    model = de.EmbeddingBagCollection([de.EmbeddingBagConfig(5, 16, "tag")])
    features = batch(2, keys=["tag"])
    variable = de.KeyedJaggedTensor(
        ["tag"], features.values(), None, features.lengths(), stride_per_key_per_rank=[[2]]
    )
    with pytest.raises(de.InputError, match="variable batch"):
        de.export(model, (variable,), path)
    with pytest.raises(de.InputError, match=r"'tag' .* is missing"):
        de.export(model, (batch(2, keys=["user"]),), path)
    with pytest.raises(TypeError, match="expected a tuple"):
        de.export(model, features, path)

    def fill_the_disk(program, file, **options):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(torch.export, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        de.export(model, (features,), path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.pt2", "old")]


def test_a_quantised_model_compiles():
    small = de.quantize(Dlrm(), keep=masks())
    compiled, arguments = (
        torch.compile(small, backend="aot_eager", fullgraph=True),
        (torch.ones(4, 3), batch(4)),
    )
    torch.testing.assert_close(compiled(*arguments), small(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "portable"), [("weighted", False), ("sequence", True)])
def test_other_programs_run_under_aotinductor(tmp_path, kind, portable):
    weighted = kind == "weighted"
    small = de.quantize(bags(True) if weighted else sequences(), MIXED, keep=masks())
    program = exported(
        de.shard_for_inference(small, ["cpu"] * 2), (batch(4, 4, weighted),), tmp_path, portable
    )
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "compiled.pt2"))
    module = torch._inductor.aoti_load_package(package)
    for sparse in bad_batches():
        with pytest.raises(RuntimeError):
            module((*sparse, torch.ones(4)) if weighted else sparse)
    for size, longest in SHAPES:
        features = batch(size, longest, weighted)
        torch.testing.assert_close(module(plain(features)), tensors(small(features)))


def test_a_portable_program_is_as_long_for_many_tables_as_for_two(tmp_path):
    nodes = []
    for count in 2, 30:
        keys = [f"t{number}" for number in range(count)]
        configs = [
            de.EmbeddingBagConfig(999 + number, 32, key, pooling=list(de.PoolingType)[number % 2])
            for number, key in enumerate(keys)
        ]
        small = de.quantize(de.EmbeddingBagCollection(configs, is_weighted=True))
        program = exported(small, (batch(2, weighted=True, keys=keys),), tmp_path, portable=True)
        nodes.append(len(program.graph.nodes))
    assert nodes[0] == nodes[1] < 130
    for size, longest in SHAPES:
        features = batch(size, longest, weighted=True, keys=keys)
        torch.testing.assert_close(program.module()(plain(features)), small(features).values())


@pytest.mark.parametrize("joined", [pytest.param(128, marks=pytest.mark.slow), 0])
def test_interleaved_formats_widths_and_poolings_keep_their_order(tmp_path, monkeypatch, joined):
    monkeypatch.setattr(de.inference.portable, "_MAX_JOINED_BLOCKS", joined)
    keys = [f"t{number}" for number in range(7)]
    configs = [
        de.EmbeddingBagConfig(
            999 + number, (32, 48)[number % 2], key, pooling="SUM" if number % 3 else "MEAN"
        )
        for number, key in enumerate(keys)
    ]
    small = de.quantize(
        de.EmbeddingBagCollection(configs), dict.fromkeys(keys, TYPES.INT8) | {"t4": TYPES.INT4}
    )
    keys = ["unread", *reversed(keys)]
    module = exported(small, (batch(2, keys=keys),), tmp_path, portable=True).module()
    for size, longest in SHAPES:
        features = batch(size, longest, keys=keys)
        torch.testing.assert_close(module(plain(features)), small(features).values())


def test_one_tables_ids_never_find_anothers_rows_in_a_portable_program(tmp_path):
    configs = [de.EmbeddingBagConfig(64, 4, key, dynamic=de.Dynamic()) for key in "ab"]
    model = de.shard(de.EmbeddingBagCollection(configs, device="meta"))
    tag = int(torch.randint(2**62, (1,), generator=torch.Generator().manual_seed(0)))  # b's, at the first try
    ids = torch.tensor([5, 5 ^ tag, 2**63 - 1])
    for held in ids[:1], ids[1:]:  # the second makes two keys equal
        de.write_rows(model, "a", ids[:1], torch.ones(1, 4))
        de.write_rows(model, "b", held, torch.randn(len(held), 4))
        features = de.KeyedJaggedTensor(["a", "b"], ids.repeat(2), lengths=torch.ones(6, dtype=torch.int64))
        module = exported(model, (features,), tmp_path, portable=True).module()
        torch.testing.assert_close(module(plain(features)), de.quantize(model, TYPES.FP32)(features).values())
