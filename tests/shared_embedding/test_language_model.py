"""distilgpt2, downloaded from Hugging Face by name, on the prose of Python's language reference."""

import copy
from pydoc_data.topics import topics

import pytest
import torch

import distembed as de


@pytest.fixture(scope="module")
def gpt2():
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def quantized(model, bits):
    """Copies the modules but not the weights, which quantising only reads."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    return de.quantize_shared_embeddings(twin, bits)


def size(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def measure(gpt2, widths, passages, tokens):
    """For each number of bits: the model, the share of the matrix saved, and the rise in perplexity."""
    model, tokenizer = gpt2
    texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 8 * tokens]
    windows = tokenizer(texts[:passages], truncation=True, max_length=tokens, return_tensors="pt").input_ids
    assert windows.shape == (passages, tokens)

    def perplexity(each):
        return torch.stack([each(ids, labels=ids).loss for ids in windows.split(1)]).mean().exp().item()

    before = perplexity(model)
    for bits in widths:
        small = quantized(model, bits)
        saved, after = (size(model) - size(small)) / model.lm_head.weight.nbytes, perplexity(small)
        print(f"{bits} bits: saves {saved:.1%}, perplexity {before:.2f} to {after:.2f}")
        yield small, saved, after / before - 1


@pytest.mark.slow
def test_eight_bits_keep_the_model(gpt2):
    model, tokenizer = gpt2
    ((small, saved, rise),) = measure(gpt2, [8], passages=4, tokens=128)
    assert saved >= 0.65 and abs(rise) < 0.03
    assert [key for key, value in small.state_dict().items() if value.numel() > 10**7] == [
        "transformer.wte.packed"
    ]
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    assert torch.equal(small.generate(**prompt, **options), model.generate(**prompt, **options))


@pytest.mark.slow
def test_perplexity_by_bits(gpt2):
    _, saved, rises = zip(*measure(gpt2, [8, 6, 5, 4], passages=16, tokens=256), strict=True)
    assert saved[0] >= 0.65 and abs(rises[0]) < 0.03
    assert saved[-1] >= 0.83 and rises[-1] > rises[0]


def tiny(kind):
    import transformers

    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(vocab_size=37, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"vocab_size": 37, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=kind == "tied"))
    model.lm_head.weight.data.copy_(model.transformer.wte.weight)
    return model.eval()


@pytest.mark.parametrize("kind", ["tied", "equal but not tied", "t5"])
@torch.no_grad()
def test_from_pretrained_gives_the_logits_of_the_quantised_model(kind, tmp_path):
    original = de.quantize_shared_embeddings(tiny(kind), bits=3)
    model, ids = copy.deepcopy(original), torch.tensor([[3, 36, 5]])
    for parameter in original.parameters():  # the copy saves itself
        parameter.zero_()
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if kind == "t5" else {})
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())  # as the Trainer does
    for name in "whole", "given":
        again, report = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(again(**inputs).logits, model(**inputs).logits)
    if kind == "tied":
        model.transformer.save_pretrained(tmp_path / "part")
        part = type(model.transformer).from_pretrained(tmp_path / "part")
        torch.testing.assert_close(part(ids)[0], model.transformer(ids)[0])


def test_a_model_around_a_quantised_part_is_never_saved_without_its_matrix(tmp_path):
    import transformers

    class Outer(transformers.GPT2PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.inner = transformers.GPT2LMHeadModel(config)
            self.post_init()

    model, ids = Outer(tiny("tied").config).eval(), torch.tensor([[3, 36, 5]])
    de.quantize_shared_embeddings(model.inner)
    with pytest.raises(TypeError, match="on this model too"):
        model.save_pretrained(tmp_path)
    de.quantize_shared_embeddings(model).save_pretrained(tmp_path)
    torch.testing.assert_close(Outer.from_pretrained(tmp_path).inner(ids).logits, model.inner(ids).logits)
