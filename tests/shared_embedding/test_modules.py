import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F

import distembed as de
from tests.shared_embedding.oracle import Tied, dequantized

IDS = torch.tensor([[0, 36, 5], [5, 5, 17]])


def quantized(**options):
    return de.quantize_shared_embeddings(Tied(), **options)


def assert_one_buffer(model):
    """The head reads the embedding's buffer itself: wiping that leaves it only its bias."""
    assert [name for name, _ in model.named_buffers(remove_duplicate=False)] == ["embed.packed"]
    assert list(model.state_dict()) == ["embed.packed", "body.weight", "body.bias", "head.bias"]
    model.embed.packed.zero_()
    assert torch.equal(model.head(torch.ones_like(model.body.bias)), model.head.bias)


@pytest.mark.parametrize(("bias", "symmetric"), [(True, False), (False, True)])
def test_equals_the_float_model_on_rounded_weights(backend, bias, symmetric):
    model = Tied(bias=bias).to(backend)
    twin, ids = copy.deepcopy(model), IDS.to(backend)
    twin.embed.weight.data.copy_(dequantized(twin.embed.weight, symmetric=symmetric))
    assert de.quantize_shared_embeddings(model, symmetric=symmetric) is model
    assert torch.equal(model.embed(ids), twin.embed(ids))
    for each in (ids, ids.T.int(), ids[0, 1], ids[:0], ids[:, :0]):
        torch.testing.assert_close(model(each), twin(each), rtol=1e-5, atol=2e-5)


def test_the_other_layers_still_train():
    model = Tied()
    twin = copy.deepcopy(model)
    twin.embed.weight.data.copy_(dequantized(twin.embed.weight))
    for each in (de.quantize_shared_embeddings(model), twin):
        F.cross_entropy(each(IDS[0]), IDS[1]).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, twin.get_parameter(name).grad)


def test_the_float_matrix_is_freed():
    model = Tied()
    weight, bias = weakref.ref(model.embed.weight), model.head.bias
    de.quantize_shared_embeddings(model.eval())
    gc.collect()
    assert weight() is None and model.head.bias is bias
    assert not model.embed.training and not model.head.training
    assert_one_buffer(model)


@pytest.mark.parametrize("name", ["reference", "numba"])
def test_no_call_holds_the_matrix_in_float(name):
    model = de.quantize_shared_embeddings(Tied(8192, 256))
    with de.flags.override(backend=name), torch.profiler.profile(profile_memory=True) as profile:
        model(IDS).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 8192 * 256 * 4 / 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_change_the_outputs_but_not_the_buffer(dtype):
    model = quantized()
    rows, logits, packed = model.embed(IDS), model(IDS), model.embed.packed.clone()
    model = model.half() if dtype == torch.float16 else model.to(dtype)
    assert torch.equal(model.embed.packed, packed) and torch.equal(model.embed(IDS), rows.to(dtype))
    torch.testing.assert_close(model(IDS), logits.to(dtype), rtol=0.02, atol=0.1)
    assert_one_buffer(model)
    assert de.quantize_shared_embeddings(Tied().to(dtype))(IDS).dtype == dtype


def test_type_would_destroy_the_bytes_and_raises():
    model = quantized()
    with pytest.raises(TypeError, match="embed: packed bytes"):
        model.type(torch.float16)
    assert model.embed.packed.dtype == torch.uint8


def test_copies_are_tied_within_themselves_only():
    model, file = quantized(), io.BytesIO()
    expected = model(IDS)
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(IDS), expected)
        assert_one_buffer(other)
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_moves_and_loads_keep_one_buffer(assign):
    source, moved = quantized(), quantized().to("meta")
    assert moved(IDS.to("meta")).shape == (2, 3, 37)
    with torch.device("meta"):
        hollow = quantized()
    for model in (quantized(), moved, hollow):
        if not assign:
            model.to_empty(device="cpu")
        model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert torch.equal(model(IDS), source(IDS))
        assert_one_buffer(model)


def test_a_buffer_of_another_layout_or_version_is_refused():
    model = de.quantize_shared_embeddings(Tied(bias=False))
    before, newer = model.embed.packed.clone(), model.embed.packed.clone()
    newer[0] = 2
    other = de.quantize_shared_embeddings(Tied(rows=38)).embed.packed
    assert other.shape == before.shape
    for packed, message in ((other, "rows=38"), (newer, "version 1, found 2"), (before.float(), "uint8")):
        with pytest.raises(RuntimeError, match=f"embed.packed: .*{message}"):
            model.load_state_dict(model.state_dict() | {"embed.packed": packed})
        assert torch.equal(model.embed.packed, before)


@pytest.mark.parametrize("bad", [37, -1, 2**32 + 2])
def test_a_bad_id_raises_and_the_next_call_works(backend, bad):
    model, ids = quantized().to(backend), IDS.to(backend)
    expected = model.embed(ids)
    with pytest.raises(de.InputError, match=f"embed: found id {bad}, expected 0 to 36"):
        model(torch.tensor([3, bad], device=backend))
    assert torch.equal(model.embed(ids), expected)


def test_other_bad_inputs_raise():
    model = quantized()
    for ids in (IDS.float(), IDS.bool(), IDS.to("meta")):
        with pytest.raises(de.InputError, match="embed: found"):
            model(ids)
    for x in (torch.zeros(2, 32), torch.zeros(64).long(), torch.tensor(1.0)):
        with pytest.raises(de.InputError, match="head: found"):
            model.head(x)
