"""A BERT model as a plain loop over its layers. From transformers' own forward, the peers would not fuse attention."""

import math

import torch
from transformers import AutoModel


class PlainEncoder(torch.nn.Module):
    """Gives the last hidden state or, given a mask, its mean over each sentence."""

    def __init__(self, name, *, sdpa):
        super().__init__()
        self.model, self.sdpa = AutoModel.from_pretrained(name, dtype=torch.float32), sdpa
        self.eval().requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        embeddings = self.model.embeddings
        x = embeddings.word_embeddings(input_ids) + embeddings.token_type_embeddings.weight[0]
        x = embeddings.LayerNorm(x + embeddings.position_embeddings(embeddings.position_ids[:, : input_ids.shape[1]]))
        bias = None if attention_mask is None else (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        for layer in self.model.encoder.layer:
            x = layer.attention.output(self._attend(layer.attention.self, x, bias), x)
            x = layer.output(layer.intermediate(x), x)
        if attention_mask is None:
            return x
        weights = attention_mask.unsqueeze(-1).float()
        return (x * weights).sum(1) / weights.sum(1)

    def _attend(self, attention, x, bias):
        heads, width = attention.num_attention_heads, attention.attention_head_size
        q, k, v = (f(x).view(*x.shape[:2], heads, width) for f in (attention.query, attention.key, attention.value))
        q, v = q.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3)
        if self.sdpa:
            y = torch.nn.functional.scaled_dot_product_attention(q, k.permute(0, 2, 1, 3), v, bias)
        else:
            scores = q @ k.permute(0, 2, 3, 1) / math.sqrt(width)
            y = (scores if bias is None else scores + bias).softmax(-1) @ v
        return y.permute(0, 2, 1, 3).reshape(*x.shape[:2], heads * width)


def examples(seed=0):
    """The inputs of each form, by the name of its file."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1000, 20000, (2, 128), generator=generator)
    mask = (torch.arange(128) < torch.randint(8, 129, (2, 1), generator=generator)).long()
    return {"hidden": {"input_ids": ids}, "pooled": {"input_ids": ids * mask, "attention_mask": mask}}
