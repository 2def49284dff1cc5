import torch

from adapters import save_adapter


def test_it_folds_the_layers_and_writes_a_page(save_model, command, tmp_path):
    folder, _ = save_model("qwen3", num_hidden_layers=6)
    status, (out, _) = command("explain", folder, "--tokens=3", "--cached=50", "--html", tmp_path / "page.html")
    assert status == 0
    assert "5 times in all" in out  # the sixth and last layer differs: Pad has moved into it
    assert "<dt>q</dt><dd>float32[1, 3, 6, 128]" in (tmp_path / "page.html").read_text("utf-8")


def test_debug_passes_a_sound_model(tiny, command):
    status, (out, _) = command("explain", tiny[0], "--debug", "Once upon a time", "--dtype=bfloat16")
    assert (status, out) == (0, "Every node agrees with its reference, and none gives a NaN.\n")


def test_debug_finds_a_damaged_weight(save_model, folder, command):
    _, model = save_model("llama")
    model.model.layers[1].mlp.down_proj.weight[5, 7] = torch.nan
    model.save_pretrained(folder)
    message, _ = command("explain", folder, "--debug", "Once")
    assert "gives NaN at [0, 5]" in message
    assert message.endswith("weight holds NaN")


def test_it_shows_the_adapter_beside_a_checkpoint(tiny, folder, command):
    save_adapter(folder, tiny[1])
    assert "AdapterLinear" in command("explain", folder)[1].out
    assert command("explain", folder, "--debug", "Once")[0] == 0
