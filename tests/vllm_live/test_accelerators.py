"""The model on the KV memory and the metadata of vLLM's GPU runner and of vllm-ascend, in Triton's interpreter.

vLLM would take a Triton on its path for a working one, so `make test-vllm` runs this file in a process of its own.
"""

import __future__

import ast
import os
import sys
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu import attn_utils

import atb_py as atb
from atb_py.integrations import vllm as plug_in
from atb_py.integrations.vllm.model import AtbForCausalLM
from atb_py.models.generation import buckets

from pages import ROOT
from simulated import CPU, simulating

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs Triton's interpreter")

BLOCK = 16
WHEELS = ROOT / ".venv-vllm/wheels"


@pytest.fixture
def accelerator(monkeypatch):
    EngineArgs.__post_init__(EngineArgs())  # loads the plug-in, while there is none
    monkeypatch.setattr(plug_in, "accelerator", lambda: "cuda")
    with simulating(monkeypatch) as vendor:
        yield vendor


def configured(folder, **options):
    with pytest.warns(UserWarning, match=f"serving on {plug_in.accelerator()} has never run on real hardware"):
        return EngineArgs(
            folder, dtype="float32", block_size=BLOCK, skip_tokenizer_init=True, **options
        ).create_engine_config()


def from_ascend(scope, path, *names):
    """vllm-ascend cannot be imported without CANN, so these definitions are run from its wheel, over vLLM's names."""
    [wheel] = WHEELS.glob("vllm_ascend-*.whl")
    tree = ast.parse(zipfile.ZipFile(wheel).read(f"vllm_ascend/{path}"))
    for node in tree.body:
        ours = isinstance(node, ast.Import | ast.ImportFrom) and "ascend" not in ast.unparse(node).lower()
        if (ours and "npu" not in ast.unparse(node)) or getattr(node, "name", "") in names:
            exec(compile(ast.Module([node], []), path, "exec", __future__.annotations.compiler_flag), scope)


def bind_as_ascend(monkeypatch, config, cache_config, groups, block_sizes):
    unused = "DeepseekV41CacheLayer AscendStep5CSATailRing AscendStep5SparseSummaryCacheLayer AscendHYV4FlashAttention"
    scope = {"__name__": "vllm", **dict.fromkeys([*unused.split(), "UniformTypeKVCacheSpecs"], SimpleNamespace)}
    scope["get_group_layer_layouts"] = lambda group: group.kv_cache_specs
    views = "create_kv_cache_runtime_views", "create_cache_component_views", "_runtime_cache_groups"
    from_ascend(scope, "worker/v2/attn_utils.py", "can_use_unified_kv_cache", *views)
    from_ascend(scope, "patch/worker/patch_bind_kv_cache.py", "bind_kv_cache_to_layers")
    from_ascend(scope, "attention/utils.py", "AscendCommonAttentionMetadata")
    assert scope["can_use_unified_kv_cache"](config, cache_config.kv_cache_groups)
    backing = torch.full((cache_config.kv_cache_tensors[0].size,), -1, dtype=torch.int8)
    layout = config.cache_config.get_resolved_kv_cache_layout()
    caches = scope[views[0]](cache_config, backing, groups[0], block_sizes, {}, layout)
    scope["bind_kv_cache_to_layers"](caches, config.compilation_config.static_forward_context)
    monkeypatch.setattr(attn_utils, "CommonAttentionMetadata", scope["AscendCommonAttentionMetadata"])


def bind_as_cuda(_monkeypatch, config, cache_config, _groups, block_sizes):
    attn_utils.init_kv_cache(config.compilation_config.static_forward_context, cache_config, CPU, block_sizes, config)


@pytest.mark.parametrize(("kind", "bind"), [("cuda", bind_as_cuda), ("npu", bind_as_ascend)])
def test_a_profile_a_prompt_and_decode_steps(accelerator, monkeypatch, random_model, kind, bind):
    monkeypatch.setattr(plug_in, "accelerator", lambda: kind)
    folder, truth = random_model("mistral", sliding_window=8)
    config = configured(folder)
    with set_current_vllm_config(config):
        model = AtbForCausalLM(vllm_config=config)
        model.load_weights(truth.state_dict().items())
        with set_forward_context(None, config):
            assert model(torch.zeros(3, dtype=torch.int32), torch.zeros(3, dtype=torch.int64)).shape == (3, 64)
        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = [layout.name for layout in model.cache.get_attn_backend().supported_kv_cache_layouts()]
        resolve_kv_cache_layout(config, [layouts], layers.values())
        [cache_config] = get_kv_cache_configs(config, [layers], [1 << 16], get_global_kv_cache_groups(config, [layers]))
        groups, _, block_sizes = attn_utils.init_attn_backend(cache_config, config, CPU)
        bind(monkeypatch, config, cache_config, groups, block_sizes)
    # Huawei's attention wants a layer's blocks together, which holds only while vLLM leaves their contents alone.
    assert model.cache.memory[0][0].transpose(1, 2).is_contiguous() == (kind == "npu")
    assert (len(cache_config.kv_cache_groups), cache_config.needs_kv_cache_zeroing) == (1, False)
    handed = []
    for module in (buckets, sys.modules[AtbForCausalLM.__module__]):
        monkeypatch.setattr(module, "knowing", lambda *pairs: handed.extend(pairs) or nullcontext())

    sequences, table = [[*range(50, 68)], [7, 8, 9, 10]], torch.tensor([[5, 2, 0, 0], [3, 0, 0, 0]], dtype=torch.int32)
    for spans in ([(0, 15), (0, 1)], [(15, 16), (1, 2)], [(16, 17), (2, 3)], [(17, 18), (3, 4)]):
        places = [(s, p) for s, span in enumerate(spans) for p in range(*span)]
        padding = [0] * (-len(places) % 4)  # as for one of vLLM's own graphs
        ids = torch.tensor([sequences[s][p] for s, p in places] + padding, dtype=torch.int32)
        slots = torch.tensor([table[s, p // BLOCK] * BLOCK + p % BLOCK for s, p in places] + [-1] * len(padding))
        counts, lengths = torch.tensor([0, *(end - start for start, end in spans)]), torch.tensor(spans)[:, 1].int()
        starts, longest = counts.cumsum(0).int(), int(lengths.max())
        metadata = attn_utils.build_attn_metadata(
            groups,
            2,
            len(places),
            starts,
            starts,
            int(counts.max()),
            lengths,
            max(longest, 17),
            [table],
            slots[None],
            cache_config,
            seq_lens_cpu_upper_bound=lengths.clone(),
        )
        with set_forward_context(metadata, config), torch.inference_mode():
            hidden = model(ids, torch.tensor([p for _, p in places] + padding))
            logits = model.compute_logits(hidden[starts[1:] - 1])
        wanted = [
            truth(torch.tensor([tokens[:end]])).logits[0, -1] for tokens, (_, end) in zip(sequences, spans, strict=True)
        ]
        assert len(hidden) == len(ids)
        assert [(x.tolist(), list(known)) for x, known in handed[-2:]] == [(x.tolist(),) * 2 for x in (lengths, starts)]
        torch.testing.assert_close(logits, torch.stack(wanted), rtol=0, atol=1e-4)
    assert [graph.replays for graph in accelerator.graphs] == [2]


@pytest.mark.usefixtures("accelerator")
def test_the_config_for_an_accelerator(random_model):
    folder, _ = random_model("llama")
    config = configured(folder, gpu_memory_utilization=0.5, additional_config={"atb_quantize": "int8", "other": 1})
    compilation = config.compilation_config
    assert (compilation.mode, compilation.cudagraph_mode) == (CompilationMode.NONE, CUDAGraphMode.NONE)
    assert config.cache_config.enable_extensible_kv_cache is False
    assert (config.additional_config, config.model_config.atb.quantize) == ({"other": 1}, "int8")
    with pytest.raises((atb.AtbError, ValueError), match="--enable-lora on an accelerator"):
        EngineArgs(folder, enable_lora=True).create_engine_config()
