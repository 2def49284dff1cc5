"""OLMo 2, and Olmo 3, which adds windows."""

from atb_py.models.checkpoints.gguf.architectures.architecture import DENSE, POST_NORMS, QK_NORMS, Architecture, Config


class Olmo2(Architecture):
    model_type = "olmo2"
    names = {name: new for name, new in DENSE.items() if "norm" not in name} | QK_NORMS | POST_NORMS

    def config(self) -> Config:
        config = super().config()
        if not self.keys.count("attention.sliding_window", 0):
            return config
        full = config["rope_parameters"]
        ropes = self.two_ropes(full, full["rope_theta"])
        return config | self.windows(4) | {"model_type": "olmo3", "rope_parameters": ropes}
