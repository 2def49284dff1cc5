"""Small random models of many kinds, as graphs and through `accelerate`, against their stock forwards."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import atb_py as atb
from atb_py.graphs import passes
from atb_py.graphs.planning import compiler

pytestmark = pytest.mark.filterwarnings("error:atb-py")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SHAPES = [(2, 7), (3, 11), (5, 20), (1, 9), (4, 4)]


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make(family, kind=transformers.AutoModel, attention=None, **sizes):
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **SIZES | tokens | sizes)
    model = kind.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def text(batch, tokens):
    mask = (torch.arange(tokens) < torch.randint(1, tokens + 1, (batch, 1))).long()
    return {"input_ids": torch.randint(3, 64, (batch, tokens)) * mask, "attention_mask": mask}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2**-14, atol=2**-14)


def whisper():
    heads = {"decoder_attention_heads": 4, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    return make("whisper", num_mel_bins=6, max_source_positions=10, **heads).encoder


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3)}
    return make("wav2vec2", num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=1, **convolutions)


MODELS = {
    "bert": (lambda: make("bert"), text),
    "bert, eager attention": (lambda: make("bert", attention="eager"), text),
    "deberta": (lambda: make("deberta-v2"), text),
    "gpt2": (lambda: make("gpt2", transformers.AutoModelForCausalLM), text),
    "bloom": (lambda: make("bloom"), text),
    "vit": (lambda: make("vit", image_size=16, patch_size=4), lambda b, _: {"pixel_values": torch.randn(b, 3, 16, 16)}),
    "whisper": (whisper, lambda batch, _: {"input_features": torch.randn(batch, 6, 20)}),
    "wav2vec2": (wav2vec2, lambda batch, n: {"input_values": torch.randn(batch, 40 + 7 * n)}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_native_call_at_any_size(name):
    model, inputs = MODELS[name][0](), MODELS[name][1]
    graph = atb.graph(model, strict=True)
    with mock.patch.object(compiler, "Program", wraps=compiler.Program) as programs:
        for shape in SHAPES:
            given = inputs(*shape)
            ours, theirs = graph(**given), model(**given)
            assert type(ours) is type(theirs)
            assert_close(ours[0], theirs[0])
    assert programs.call_count == 2
    assert "softmax" not in graph.explain(**given).partition("launches:")[2]


def test_gpt2_is_one_region_under_torch_compile(capsys):
    torch.compiler.reset()
    model, given = make("gpt2", transformers.AutoModelForCausalLM, num_hidden_layers=1), text(2, 7)
    assert_close(torch.compile(model, backend="atb", options={"explain": True})(**given).logits, model(**given).logits)
    assert capsys.readouterr().out.count("taken, as region") == 1


def test_an_accelerated_encoder_follows_its_weights_and_can_be_restored():
    stock, given = make("bert", transformers.AutoModelForSequenceClassification), text(3, 6)
    model = atb.accelerate(copy.deepcopy(stock))
    with mock.patch.object(compiler, "Program", wraps=compiler.Program) as programs:
        for _ in range(2):
            assert_close(model(**given, output_hidden_states=True), stock(**given, output_hidden_states=True))
            assert_close(model(**given), stock(**given))
            for twin in (model, stock):
                twin.bert.encoder.layer[0].attention.self.value.weight.data.mul_(2)
    assert programs.call_count == 4
    assert_close(copy.deepcopy(model)(**given), stock(**given))
    assert "forward" not in vars(atb.restore(model))


def test_what_a_graph_cannot_serve_goes_to_the_stock_forward():
    stock, given = make("bert"), text(2, 5)
    model = atb.accelerate(copy.deepcopy(stock))
    with torch.enable_grad(), pytest.warns(UserWarning, match="does not serve gradients"):
        assert model(**given).pooler_output.requires_grad
    seen = []
    model.pooler.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="hooks"):
        assert_close(model(**given), stock(**given))
    model(**given)
    assert len(seen) == 2


def test_generation_with_an_accelerated_encoder_and_decoder():
    stock, given = make("t5", transformers.AutoModelForSeq2SeqLM, d_kv=8, d_ff=48, num_decoder_layers=1), text(2, 6)
    with pytest.warns(UserWarning, match="Cache as an argument"):
        ours = atb.accelerate(copy.deepcopy(stock)).generate(**given, max_new_tokens=4)
    assert torch.equal(ours, stock.generate(**given, max_new_tokens=4))


def test_a_trained_sentence_transformer_skips_its_padding():
    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model, sentences = atb.accelerate(copy.deepcopy(stock)), ["Hi.", "A tensor is an array with any number of axes."]
    with mock.patch.object(passes, "skip_padding", wraps=passes.skip_padding) as skipping:
        assert_close(model.encode(sentences), stock.encode(sentences))
    assert [note.rule for note in skipping.call_args.args[1].fused][-1] == "padding skipped"
    assert_close(*(m.encode(sentences, output_value="token_embeddings") for m in (model, stock)))
    assert_close(copy.deepcopy(model).encode(sentences), stock.encode(sentences))
    assert not {"forward", "encode"} & vars(atb.restore(model)).keys()
