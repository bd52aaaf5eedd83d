import pytest
import torch
from torch import nn

import distembed as de
from tests.shared_embedding.oracle import Tied, dequantized

IDS = torch.arange(37)


def layers(**weights):
    """Names that start with `e` are embeddings, the others linear layers."""
    model = nn.ModuleDict()
    for name, weight in weights.items():
        rows, width = weight.shape
        model[name] = nn.Embedding(rows, width) if name[0] == "e" else nn.Linear(width, rows, bias=False)
        model[name].weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.clone())
    return model


def weight():
    return nn.Parameter(torch.randn(37, 32))


def assert_holds(model, names, original):
    for name in names:
        found = model[name](IDS) if name[0] == "e" else model[name](torch.eye(32)).T
        torch.testing.assert_close(found, dequantized(original))


def assert_refused(model, message, **options):
    before = dict(model.named_modules())
    with pytest.raises(ValueError, match=message):
        de.quantize_shared_embeddings(model, **options)
    assert dict(model.named_modules()) == before


def test_pairs_are_found_by_value_and_the_rest_is_untouched():
    a, b = weight(), weight()
    model = layers(hb=b.data, ea=a, eb=b, ha=a, ec=weight(), hc=weight())
    model["lazy"] = nn.LazyLinear(3)
    others = model.ec, model.hc
    de.quantize_shared_embeddings(model)
    assert (model.ec, model.hc) == others and len(list(model.buffers())) == 2
    assert_holds(model, ["ea", "ha"], a)
    assert_holds(model, ["eb", "hb"], b)


def test_a_model_without_a_pair_is_untouched_with_a_warning():
    a = torch.randn(2000, 32)
    b = a.clone()
    b[-1, -1] += 1
    model = layers(e=a, h=b)
    with pytest.warns(UserWarning, match="nothing was quantised"):
        de.quantize_shared_embeddings(model)
    assert type(model.e) is nn.Embedding and type(model.h) is nn.Linear


def test_an_encoder_and_a_decoder_share_the_buffer():
    a = weight()
    model = layers(encoder=a, e_decoder=a, h=a)
    model["e_alias"] = model.encoder
    de.quantize_shared_embeddings(model)
    assert list(model.state_dict()) == ["encoder.packed"]
    assert_holds(model, model.keys(), a)


@pytest.mark.parametrize("names", [("e", "h1", "h2"), ("e1", "e2", "h")])
def test_ambiguous_pairs_raise_until_they_are_named(names):
    a = weight()
    model = layers(**dict.fromkeys(names, a.data))
    assert_refused(model, "ambiguous: " + ", ".join(map(repr, names)))
    spare = model[names[1]]
    de.quantize_shared_embeddings(model, pairs={names[0]: names[2]})
    assert model[names[1]] is spare
    assert_holds(model, names[::2], a)


def test_named_pairs_with_a_layer_in_common_share_the_buffer():
    a = weight()
    model = layers(e1=a, e2=a, h1=a, h2=a)
    de.quantize_shared_embeddings(model, pairs=[("e1", "h1"), ("e2", "h2"), ("e1", "h2")])
    assert len(model.state_dict()) == 1
    assert_holds(model, model.keys(), a)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": {"embed": "nothing"}}, "nn.Linear at 'nothing', found no module"),
        ({"pairs": {"head": "embed"}}, "nn.Embedding at 'head', found Linear"),
        ({"pairs": {"embed": "body"}}, "must hold the same values"),
        ({"pairs": ("embed", "head")}, r"expected \(embedding name, linear name\)"),
        ({"bits": 0}, "bits must be 1 to 8"),
        ({"bits": 9}, "bits must be 1 to 8"),
        *(({"group_size": size}, "'embed': group_size .* width 64") for size in (0, -16, 8, 48, 128)),
    ],
)
def test_bad_options_raise(options, message):
    assert_refused(Tied(), message, **options)


def test_one_symmetric_bit_warns():
    with pytest.warns(UserWarning, match="rounds every value to 0"):
        model = de.quantize_shared_embeddings(Tied(), 1, symmetric=True)
    assert not model.embed(IDS).any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_weight_in_the_second_pair_leaves_the_first_alone(value):
    a, b = weight(), weight()
    b.data[20, 3] = value
    assert_refused(layers(ea=a, ha=a, eb=b, hb=b), "'eb': row 20 holds a NaN or an infinity")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.embed, "max_norm", 1.0), "'embed': max_norm"),
        (lambda model: setattr(model.embed, "__class__", Scaled), "'embed': Scaled has its own forward"),
        (lambda model: setattr(model.head, "forward", torch.relu), "'head': Linear has its own forward"),
        (lambda model: model.head.register_forward_hook(print), "'head': its hooks"),
        (lambda model: model.head.register_buffer("gain", torch.ones(1)), r"'head': its state \['gain'\]"),
        (lambda model: nn.utils.parametrizations.weight_norm(model.head), "'head': its state"),
    ],
)
def test_behaviour_that_would_be_lost_raises(change, message):
    model = Tied()
    change(model)
    assert_refused(model, message)


def test_options_that_do_not_change_the_output_pass():
    class Renamed(nn.Embedding):
        pass

    model = Tied()
    model.embed = Renamed(37, 64, padding_idx=2, scale_grad_by_freq=True, sparse=True)
    original = model.embed.weight = model.head.weight
    de.quantize_shared_embeddings(model)
    assert torch.equal(model.embed(IDS), dequantized(original)) and model.embed.padding_idx == 2
