"""The engines that a language model is measured against. Each file lists the settings that could be one's best."""

from atb_py.bench.peers import llama_cpp, onnxruntime, openvino
from atb_py.bench.peers.setting import Peer

ENGINES: tuple[Peer, ...] = (llama_cpp.settings, openvino.settings, onnxruntime.settings)
