"""gpt-oss. transformers has each expert transposed, with its gates and ups in turns."""

from atb_py.errors import AtbError
from atb_py.models.checkpoints.gguf.architectures.architecture import DENSE, EXPERTS, POST_NORM, Architecture, Config
from atb_py.models.checkpoints.gguf.tensors import with_axes
from atb_py.models.stored import Stored, join


class GptOss(Architecture):
    model_type = "gpt_oss"
    names = DENSE | {
        **POST_NORM,
        **EXPERTS,
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    }

    def attention(self) -> Config:
        return super().attention() | self.windows(2)

    def mlp(self) -> Config:
        self.keys.ignore("feed_forward_length")  # no layer is dense
        return {
            "intermediate_size": self.keys.count("expert_feed_forward_length"),
            "num_local_experts": self.keys.count("expert_count"),
            "num_experts_per_tok": self.keys.count("expert_used_count"),
        }

    def rope(self) -> Config:
        """No key says that the model leaves the ends of YaRN's ramp unrounded, and llama.cpp rounds them."""
        rope = super().rope()
        return rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope

    def restore(self) -> None:
        self.tensors.change(r"ffn_gate_up_exps\..*", _refused)
        self.tensors.join_experts(_in_turns)
        self.tensors.change(r"ffn_(gate_up|down)_exps\.weight", lambda stack: with_axes(stack, 3).transposed())


def _in_turns(gate: Stored, up: Stored) -> Stored:
    """By way of a new axis, which takes one copy."""
    experts, rows, *depth = gate.shape
    pairs = join([half.map_rows((experts, rows, 1, *depth), lambda x: x.unsqueeze(2)) for half in (gate, up)], 2)
    return pairs.map_rows((experts, 2 * rows, *depth), lambda x: x.flatten(1, 2))


def _refused(_: Stored) -> Stored:
    raise AtbError("expected the gates and the ups in a tensor each")
