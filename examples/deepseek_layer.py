"""A decode step of a DeepSeek-V3 layer in int8, built from ATB's operations as an Ascend serving back end builds it."""

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3RotaryEmbedding

import atb_py as atb

# The 128 heads and the latent are DeepSeek's. All else is smaller, and the weights are random.
CONFIG = DeepseekV3Config(
    hidden_size=512,
    q_lora_rank=256,
    n_routed_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=128,
    first_k_dense_replace=0,
    attn_implementation="sdpa",
    experts_implementation="eager",
)
SEQUENCES, STEPS, BLOCK = 4, 24, 16
STEP_INPUTS = ("x", "cos", "sin", "slots", "block_tables", "context_lens", "kv_cache", "rope_cache", "choices")
HALF = atb.ACL_FLOAT16


def int8(weight):
    scale = weight.abs().amax(-1) / 127
    return (weight / scale[..., None]).round().to(torch.int8), scale


def by_halves(weight):
    """DeepSeek rotates neighbouring values, and ATB the halves of a head. So the last rows are reordered."""
    rest, rotary = weight.split([weight.shape[-2] - CONFIG.qk_rope_head_dim, CONFIG.qk_rope_head_dim], -2)
    return torch.cat([rest, rotary[..., 0::2, :], rotary[..., 1::2, :]], -2)


def weights_of(layer):
    attention, mlp, heads = layer.self_attn, layer.mlp, (CONFIG.num_attention_heads, -1)
    wuk, wuv = attention.kv_b_proj.weight.unflatten(0, heads).split([CONFIG.qk_nope_head_dim, CONFIG.v_head_dim], 1)
    floats = {
        "gamma0": layer.input_layernorm.weight,
        "beta0": torch.zeros(CONFIG.hidden_size),
        "gamma1": attention.q_a_layernorm.weight,
        "beta1": torch.zeros(CONFIG.q_lora_rank),
        "gamma2": attention.kv_a_layernorm.weight,
        "wuk": wuk,
        "wuv": wuv,
        "mlp_gamma": layer.post_attention_layernorm.weight,
        "unused": torch.empty(0),
    }
    projections = {
        "wdqkv": torch.cat([by_halves(attention.kv_a_proj_with_mqa.weight), attention.q_a_proj.weight]),
        "wuq": by_halves(attention.q_b_proj.weight.unflatten(0, heads)).flatten(0, 1),
        "wo": attention.o_proj.weight,
        "experts_up": mlp.experts.gate_up_proj,
        "experts_down": mlp.experts.down_proj,
        "shared_up": torch.cat([mlp.shared_experts.gate_proj.weight, mlp.shared_experts.up_proj.weight]),
        "shared_down": mlp.shared_experts.down_proj.weight,
    }
    weights = {name: x.half().contiguous() for name, x in floats.items()}
    for name, weight in projections.items():
        weights[name], weights[f"{name}_scale"] = int8(weight)
    return weights | {"router": mlp.gate.weight, "router_bias": mlp.gate.e_score_correction_bias}


class LayerBuilder(atb.Builder):
    def node(self, param, *inputs):
        node = self.add_node(inputs, param)
        return [node.get_output(i) for i in range(node.operation.output_num)]

    def view(self, source, function):
        self.reshape(source, function, f"{source}_view")
        return f"{source}_view"

    def quantize(self, x):
        return self.node(atb.ElewiseParam("ELEWISE_DYNAMIC_QUANT"), x)

    def project(self, weight, x, x_scale):
        param = atb.LinearParam(has_bias=False, out_data_type=HALF, quant_mode="PER_TOKEN")
        return self.node(param, x, weight, f"{weight}_scale", x_scale)[0]

    def attention(self, scale):
        q_nope, kv_cache, q_rope, rope_cache = self.node(
            atb.MlaPreprocessParam(cache_mode="KROPE_CTKV", quant_mode="PER_TOKEN_QUANT_SYMM"),
            *("x", "gamma0", "beta0", "unused", "unused", "wdqkv", "wdqkv_scale", "unused"),
            *("gamma1", "beta1", "unused", "unused", "wuq", "wuq_scale", "unused"),
            *("gamma2", "cos", "sin", "wuk", "kv_cache", "rope_cache", "slots", "unused", "unused"),
        )
        latent = atb.MultiLatentAttentionParam(CONFIG.num_attention_heads, scale, 1, cache_mode="KROPE_CTKV")
        [mixed] = self.node(latent, q_nope, q_rope, kv_cache, rope_cache, "block_tables", "context_lens")
        [heads] = self.node(atb.LinearParam(has_bias=False, matmul_type="MATMUL_EIN_SUM"), mixed, "wuv")
        return self.project("wo", *self.quantize(self.view(heads, lambda shape: [shape[0], shape[1] * shape[2]])))

    def routed_experts(self, x, quantized, x_scale):
        k = CONFIG.num_experts_per_tok
        [logits] = self.node(atb.LinearParam(has_bias=False), x, "router")
        route = atb.FusedAddTopkDivParam(CONFIG.n_group, CONFIG.topk_group, 2, k, scale=CONFIG.routed_scaling_factor)
        shares, ids = (self.view(y, lambda shape: [shape[0] * k]) for y in self.node(route, logits, "router_bias"))
        tokens, ends, order = self.node(atb.GatingParam(k, CONFIG.n_routed_experts), ids, "choices")

        def product(kind, weight, rows, scale):
            param = atb.GroupedMatmulWithRoutingParam(top_k=k, grouped_matmul_type=kind, out_data_type=HALF)
            return self.node(param, rows, weight, ends, tokens, f"{weight}_scale", scale)[0]

        hidden, scale = self.node(
            atb.SwigluQuantParam(), product("GROUPED_MATMUL_UP", "experts_up", quantized, x_scale)
        )
        # The sum over a token's experts is unweighted, so each row's share goes into its scale.
        [scale] = self.node(atb.ElewiseParam("ELEWISE_MUL"), scale, *self.node(atb.GatherParam(), shares, order))
        return product("GROUPED_MATMUL_DOWN", "experts_down", hidden, scale)

    def layer(self, scale):
        norm = atb.RmsNormParam("RMS_NORM_PRENORM", pre_norm_param={"epsilon": CONFIG.rms_norm_eps})
        normed, out = self.node(norm, self.attention(scale), "x", "mlp_gamma")
        quantized = self.quantize(normed)
        shared = self.project("shared_down", *self.node(atb.SwigluQuantParam(), self.project("shared_up", *quantized)))
        for term in (shared, self.routed_experts(normed, *quantized)):
            [out] = self.node(atb.ElewiseParam("ELEWISE_ADD"), out, term)
        return out


def random_layer():
    layer = DeepseekV3DecoderLayer(CONFIG, 0).requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_(*((1, 0.2) if weight.dim() == 1 else (0, weight.shape[-1] ** -0.5)))
    layer.mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    return layer


torch.manual_seed(0)
layer = random_layer()
weights = weights_of(layer)
builder = LayerBuilder("DeepseekLayer")
for name in (*STEP_INPUTS, *weights):
    builder.add_input(name)
builder.mark_output(builder.layer(layer.self_attn.scaling))
graph = builder.build()

x = torch.randn(SEQUENCES, STEPS, CONFIG.hidden_size).half()
cos, sin = DeepseekV3RotaryEmbedding(CONFIG)(x.float(), torch.arange(STEPS).expand(SEQUENCES, -1))
tables = torch.randperm(SEQUENCES * 2).view(SEQUENCES, 2).int()
caches = [torch.zeros(tables.numel(), BLOCK, 1, n).half() for n in (CONFIG.kv_lora_rank, CONFIG.qk_rope_head_dim)]
choices = torch.arange(SEQUENCES * CONFIG.num_experts_per_tok).int()
for t in range(STEPS):
    slots, lengths = tables[:, t // BLOCK] * BLOCK + t % BLOCK, torch.full((SEQUENCES,), t + 1).int()
    inputs = [x[:, t], cos[:, t], sin[:, t], slots, tables, lengths, *caches, choices, *weights.values()]
    [out] = graph.forward(inputs)

truth = layer(x.float(), position_embeddings=(cos, sin))[:, -1]
error = float((out - truth).norm() / (truth - x[:, -1]).norm())
print(graph.explain(inputs))
print(f"After {STEPS} steps, what the layer adds is within {error:.1%} of transformers' in fp32.")
