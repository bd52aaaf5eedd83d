"""Models of Hugging Face and of Torch-RecHub, converted by one call."""

import copy

import pytest
import torch
from torch import nn

import distembed as de
from tests.modules.any_model.models import fully_sharded, sharded, tokens, train_beside

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def transformer(name, **settings):
    import transformers

    head, own = {
        "bert": ("SequenceClassification", {"intermediate_size": 8, "classifier_dropout": 0.0}),
        "llama": ("CausalLM", {"intermediate_size": 8, "pad_token_id": 0}),
        "gemma": ("CausalLM", {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}),
        "opt": ("CausalLM", {"ffn_dim": 8, "word_embed_proj_dim": 16}),
    }[name]
    settings = {"tie_word_embeddings": False, "use_cache": False, **SIZES, **own, **settings}
    config = transformers.AutoConfig.for_model(name, max_position_embeddings=16, **settings)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()  # without dropout


def deep_fm():
    from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DeepFM

    torch.manual_seed(0)
    sparse = [SparseFeature("user", 20, 4), SparseFeature("item", 20, 4, padding_idx=0)]
    history = SequenceFeature("history", 20, 4, pooling="mean", shared_with="item", padding_idx=0)
    model = DeepFM([*sparse, history, DenseFeature("price")], sparse, {"dims": [8]})
    return model.eval()  # batch norm would see each rank's batch alone


def clicks(rank=0, step=0, shape=None):
    ids = tokens(rank, step, shape)
    return {"user": ids[:, -1], "item": ids[:, -2], "history": ids, "price": ids[:, 0] / 20}


def language_loss(model, ids):
    is_classifier = hasattr(getattr(model, "module", model), "classifier")
    return model(input_ids=ids, labels=ids[:, -1] % 2 if is_classifier else ids).loss


def click_loss(model, batch):
    return nn.functional.binary_cross_entropy(model(batch), (batch["user"] % 2).float())


def train(group, name, wrapper):
    def wrap(model):
        if wrapper == "fsdp":
            return fully_sharded(model, group)
        return nn.parallel.DistributedDataParallel(model, process_group=group)

    if name == "deep_fm":
        train_beside(deep_fm(), group, click_loss, clicks, wrap)
    else:
        train_beside(transformer(name), group, language_loss, tokens, wrap)


def needs(name):
    pytest.importorskip("torch_rechub" if name == "deep_fm" else "transformers")


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", ["bert", "llama", "gemma", "opt", "deep_fm"])
def test_two_ranks_train_as_the_original_does_in_one_process(ranks, name, wrapper):
    needs(name)
    ranks(2, train, name, wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["converted", "sharded", "quantised"])
@pytest.mark.parametrize("name", ["bert", "llama", "gemma", "opt", "deep_fm"])
def test_an_export_gives_the_originals_results(tmp_path, name, state):
    needs(name)
    plain, batch = (deep_fm(), clicks) if name == "deep_fm" else (transformer(name), tokens)
    model = de.from_torch(copy.deepcopy(plain))
    model = model if state == "converted" else sharded(model)
    model = de.quantize(model, de.DataType.FP32) if state == "quantised" else model
    de.export(model, (batch(),), tmp_path / "model.pt2")
    program, other = torch.export.load(tmp_path / "model.pt2").module(), batch(shape=(4, 7))
    torch.testing.assert_close(program(other), plain(other))
    if state == "converted":
        torch.testing.assert_close(torch.export.export(model, (other,)).module()(other), plain(other))


def initialised(group, name):
    with torch.device("meta"):
        model = de.from_torch(transformer(name, initializer_range=0.05))
    model = fully_sharded(sharded(model, group), group).to_empty(device="cpu")
    model.init_weights()
    assert language_loss(model, tokens(group.rank())).isfinite()
    return de.read_rows(model, model.get_input_embeddings().configs[0].name, torch.arange(50))


@pytest.mark.slow
def test_hugging_face_initialises_a_sharded_meta_model(ranks):
    needs("llama")
    rows, other = ranks(2, initialised, "llama")
    assert torch.equal(rows, other) and not rows[0].any()
    assert rows[1:].std().item() == pytest.approx(0.05, rel=0.1)


@pytest.mark.slow
def test_hugging_face_refuses_ties_and_saves_and_generates(tmp_path):
    needs("llama")
    with pytest.raises(ValueError, match=r"tied to lm_head\.weight"):
        de.from_torch(transformer("llama", tie_word_embeddings=True))
    plain, model = transformer("llama"), sharded(transformer("llama"))
    model.save_pretrained(tmp_path, state_dict=de.full_state_dict(model))
    loaded = sharded(type(plain).from_pretrained(tmp_path))
    expected = plain.generate(tokens() + 3, max_new_tokens=3)
    assert torch.equal(loaded.generate(tokens() + 3, max_new_tokens=3), expected)
