"""A small random model of any of transformers' families, and the proof that atb.LLM runs it as transformers does."""

import dataclasses
from unittest import mock

import torch
import transformers

import atb_py as atb
from atb_py.graphs.planning import compiler
from atb_py.models.generation.sampling import logprobs

VOCABULARY, WINDOW = 260, 11

# Whichever of these a config declares, in any of its parts.
_SMALL = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size word_embed_proj_dim embedding_size": 64,
    "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim n_inner dff intermediate_size_mlp": 96,
    "dense_intermediate_size prefix_dense_intermediate_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 48,
    "num_hidden_layers num_layers decoder_layers depth": 4,
    "num_attention_heads num_heads decoder_attention_heads linear_num_value_heads": 4,
    "num_key_value_heads num_global_key_value_heads linear_num_key_heads": 2,
    "head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input": 16,
    "global_head_dim kv_lora_rank q_lora_rank": 32,
    "rotary_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok top_k_experts moe_k moe_topk topk_group": 2,
    "n_group": 4,
    "first_k_dense_replace n_shared_experts": 1,
    "sliding_window window_size": WINDOW,
    "attention_types": [[["global", "local"], 2]],
    "sliding_window_pattern": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 1,
    "bos_token_id eos_token_id": 2,
    "is_decoder": True,
    "is_encoder_decoder": False,
}
_LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24, "num_key_value_heads": 4, "head_dim": 8}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
_OWN = {
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
    },
}


def small_config(family, **options):
    kind = transformers.CONFIG_MAPPING[family]
    declared = {field.name for field in dataclasses.fields(kind)}
    wanted = {name: value for names, value in _SMALL.items() for name in names.split()}
    wanted |= _LATENT if "kv_lora_rank" in declared else {}
    fields = {kind.attribute_map.get(name, name): value for name, value in wanted.items()}
    fields = {name: value for name, value in fields.items() if name in declared}
    for name in kind.sub_configs:
        part = getattr(kind(), name)
        if part is not None and part.model_type in transformers.CONFIG_MAPPING:
            fields[name] = small_config(part.model_type, **options.pop(name, {}))
    return kind(**fields | _OWN.get(family, {}) | options)


def random_model(config, loader=None):
    """transformers starts biases at 0, norms at 1 and attention nearly flat, all of which would hide mistakes."""
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loader = loader or (transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in loader.from_config(config, attn_implementation="eager").parameters())
    if size > 50_000_000:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.15)
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def assert_matches(llm, model):
    """A prompt's logits, and then cached decoding past the window, in a mixed batch, to the bit as if read at once."""
    given = prompts(2 * WINDOW + 15, 1, WINDOW - 4)
    with mock.patch.object(compiler, "Program", wraps=compiler.Program) as programs:
        results = llm.generate(given, max_new_tokens=WINDOW, ignore_eos=True, logprobs=0)
    assert not programs.called, "the program that was made at loading should serve every batch"
    for prompt, result in zip(given, results, strict=True):
        ids = prompt + result.token_ids
        ours, theirs = llm.logits(ids), logits_of(model, ids)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * theirs.abs().max().item())
        rows = ours[len(prompt) - 1 : -1].numpy()
        assert result.token_ids == rows.argmax(1).tolist()
        assert result.logprobs == [logprobs(row, token, 0) for row, token in zip(rows, result.token_ids, strict=True)]


def loaded(model, folder, **options):
    model.save_pretrained(folder)
    return atb.LLM(folder, **options)
