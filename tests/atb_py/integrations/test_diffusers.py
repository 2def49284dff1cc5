"""Each processor against the stock one, in a small random model."""

from unittest import mock

import diffusers
import pytest
import torch

import atb_py as atb
from atb_py.integrations.diffusers import prologue

pytestmark = pytest.mark.filterwarnings("error:atb-py")

r = torch.randn
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
TEXT_MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def common(**more):
    return {"encoder_hidden_states": r(2, 5, 12), "timestep": torch.tensor([3.0, 7.0]), **more}


def flux(fused=False):
    layers = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=12, pooled_projection_dim=8, **layers, **HEADS
    )
    if fused:
        model.fuse_qkv_projections()
    mask = {"attention_mask": r(2, 1, 11, 11)}
    ids = {"img_ids": r(6, 3), "txt_ids": r(5, 3)}
    return model, common(hidden_states=r(2, 6, 4), pooled_projections=r(2, 8), joint_attention_kwargs=mask, **ids)


def sd3(**options):
    sizes = {"joint_attention_dim": 12, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    model = diffusers.SD3Transformer2DModel(sample_size=4, in_channels=4, num_layers=2, **sizes, **HEADS, **options)
    return model, common(hidden_states=r(2, 4, 4, 4), pooled_projections=r(2, 8))


def hunyuan_video():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6)}
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4, text_embed_dim=12, pooled_projection_dim=8, guidance_embeds=False, **layers, **HEADS
    )
    return model, common(hidden_states=r(2, 4, 2, 4, 4), pooled_projections=r(2, 8), encoder_attention_mask=TEXT_MASK)


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=4, num_layers=2, joint_attention_dim=12, axes_dims_rope=(4, 6, 6), **HEADS
    )
    return model, common(hidden_states=r(2, 6, 4), img_shapes=[(1, 2, 3)] * 2, encoder_hidden_states_mask=TEXT_MASK)


def cogvideox():
    sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 5, "time_embed_dim": 8, "text_embed_dim": 12}
    model = diffusers.CogVideoXTransformer3DModel(
        in_channels=4, num_layers=2, max_text_seq_length=5, use_rotary_positional_embeddings=True, **sizes, **HEADS
    )
    return model, common(hidden_states=r(2, 2, 4, 4, 4), image_rotary_emb=(r(8, 16), r(8, 16)))


def wan(fused=False):
    model = diffusers.WanTransformer3DModel(in_channels=4, text_dim=12, ffn_dim=16, num_layers=2, **HEADS)
    if fused:
        model.fuse_qkv_projections()
    return model, common(hidden_states=r(2, 4, 2, 4, 4))


MODELS = {
    "flux": (flux, 2),
    "flux, fused": (lambda: flux(fused=True), 2),
    "sd3": (sd3, 2),
    "sd3.5": (lambda: sd3(qk_norm="rms_norm", dual_attention_layers=(0,)), 3),
    "hunyuan video": (hunyuan_video, 2),
    "qwen image": (qwen_image, 2),
    "cogvideox": (cogvideox, 2),
    "wan": (wan, 2),
    "wan, fused": (lambda: wan(fused=True), 2),
}


def build(make):
    torch.manual_seed(0)
    model, inputs = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval(), inputs


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_model_gives_the_stock_result(name):
    make, attentions = MODELS[name]
    model, inputs = build(make)
    stock, processors = model(**inputs).sample, [type(p) for p in model.attn_processors.values()]
    with mock.patch.object(prologue, "norm_rope_concat", wraps=atb.norm_rope_concat) as kernel:
        ours = atb.accelerate(atb.accelerate(model))(**inputs).sample
    assert kernel.call_count == attentions
    torch.testing.assert_close(ours, stock, rtol=2**-14, atol=2**-14)
    assert [type(p) for p in atb.restore(model).attn_processors.values()] == processors
    assert torch.equal(model(**inputs).sample, stock)


@pytest.mark.parametrize(
    ("make", "attention", "inputs"),
    [
        (cogvideox, "transformer_blocks.0.attn1", lambda: (r(2, 8, 32), r(2, 5, 32), r(2, 1, 13))),
        (sd3, "transformer_blocks.0.attn", lambda: (r(2, 8, 32), r(2, 5, 32), r(2, 1, 13, 13))),
        (wan, "blocks.0.attn1", lambda: (r(2, 8, 32), None, r(2, 1, 8, 8) > -1, (r(1, 8, 1, 16), r(1, 8, 1, 16)))),
    ],
)
@torch.no_grad()
def test_masks_that_the_models_do_not_pass_on(make, attention, inputs):
    model, given = build(make)[0], inputs()
    stock = model.get_submodule(attention)(*given)
    torch.testing.assert_close(atb.accelerate(model).get_submodule(attention)(*given), stock, rtol=2**-14, atol=2**-14)


def test_gradients_go_to_the_stock_processor_with_one_warning():
    model, inputs = build(flux)
    weight = model.transformer_blocks[0].attn.norm_q.weight
    stock = torch.autograd.grad(model(**inputs).sample.sum(), weight)
    with pytest.warns(UserWarning, match="does not serve gradients") as caught:
        ours = torch.autograd.grad(atb.accelerate(model)(**inputs).sample.sum(), weight)
    assert len(caught) == 1
    torch.testing.assert_close(ours, stock)


@torch.no_grad()
def test_an_accelerated_block_compiles():
    attention = atb.accelerate(build(flux)[0]).transformer_blocks[0].attn
    inputs = r(2, 6, 32), r(2, 5, 32), None, (r(11, 16), r(11, 16))
    torch.testing.assert_close(torch.compile(attention, backend="atb", fullgraph=True)(*inputs), attention(*inputs))


def test_a_model_without_such_attention_is_refused():
    with pytest.raises(atb.AtbError, match="a AutoencoderKL with none"):
        atb.accelerate(diffusers.AutoencoderKL())
