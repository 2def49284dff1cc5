"""LLM: text in, text out."""

import operator
import os
import reprlib
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from pydantic import TypeAdapter
from torch.distributed import ProcessGroup

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.files import find_folder, read_json
from atb_py.models.checkpoints.weights import Progress
from atb_py.models.decoder import Batch, Decoder
from atb_py.models.generation import batching
from atb_py.models.generation.batching import Request
from atb_py.models.generation.kv_pool import BLOCK_SIZE, KVPool, blocks_for
from atb_py.models.generation.sampling import Sampling
from atb_py.models.generation.stepping import Stepper
from atb_py.models.generation.text import Text
from atb_py.models.peers import poll
from atb_py.ops.base.param import validating

Prompt = str | Sequence[int] | torch.Tensor
Messages = Sequence[Mapping[str, Any]]

_DEFAULT_NEW_TOKENS = 256


class Options(TypedDict, total=False):
    """Generation is greedy unless a temperature above 0, top_k, top_p or a seed is given."""

    max_new_tokens: int | None  # by default 256, or as many as the context has room for
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    ignore_eos: bool


@dataclass(frozen=True)
class Result:
    text: str  # empty if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came


class LLM:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        kv_cache_bytes: int | None = None,
        tensor_parallel: int | ProcessGroup = 1,
        precision: str = "fast",
        _progress: Progress | None = None,
    ) -> None:
        """Loads a llama, mistral, mixtral, qwen2, qwen3 or qwen3_moe model from a hub name or a safetensors folder.

        `dtype` is that of the weights and the KV cache, by default the checkpoint's. `quantize` may be "int8".
        The KV cache defaults to room for 64 full contexts, within a quarter of the device's memory.
        `tensor_parallel` splits the model over that many of torchrun's processes, which must all make the same calls.
        With `precision="fast"`, a product may round its inputs to bf16, or to int8 for int8 weights, where the
        processor gains by that. "exact" never does. An fp32 model that is not quantized is always exact.
        """
        folder = find_folder(model)
        self.decoder = Decoder.load(
            folder,
            device=device,
            dtype=dtype,
            quantize=quantize,
            tensor_parallel=tensor_parallel,
            precision=precision,
            _progress=_progress,
        )
        self._config, self._text, self._end_tokens = self.decoder._config, Text(folder), _end_tokens(folder)
        self._pool = KVPool(
            self.decoder.kv_spec, self.decoder.device, self._config.context_length, kv_cache_bytes, self.decoder._ranks
        )
        self._stepper = Stepper(self.decoder, self._pool.memory)
        # Planning is what reads the weights, and a damaged checkpoint should fail here.
        self.decoder.step.setup([self._example_batch(1), self._pool.memory])

    def generate(self, prompts: str | Sequence[Prompt], **options: Unpack[Options]) -> list[Result]:
        """Continues each prompt, a string or a list of token ids. A result does not depend on the other prompts."""
        expect(isinstance(prompts, Iterable), "prompts", "a string or a list of prompts", type(prompts).__name__)
        ids = [self._token_ids(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        requests, tokens = self._start(ids, options)
        for _ in tokens:
            pass
        new = [request.tokens[len(prompt) :] for request, prompt in zip(requests, ids, strict=True)]
        return [Result(self._text.decode(tail) if self._text.has_tokenizer else "", tail) for tail in new]

    def chat(self, messages: str | Messages, **options: Unpack[Options]) -> Result:
        """Answers a user's message, or a conversation of {"role": ..., "content": ...}, by the chat template."""
        return self.generate([self._chat_ids(messages)], **options)[0]

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Iterator[str]:
        """Yields the text as it comes. A list of messages goes through the chat template."""
        return self._text.decode_stream(self._stream_tokens(prompt, options))

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """fp32 [T, vocabulary]: row t scores the token after token t."""
        ids = self._token_ids(token_ids)
        self._check_room(len(ids), 0)
        request = Request(ids, len(ids))
        logits = torch.empty(len(ids), self._config.vocab_size, dtype=torch.float32, device=self.decoder.device)
        try:
            batching.admit(request, self._pool, must=True)
            for rows in logits.split(batching.STEP_TOKENS):
                batch = batching.batch_in_step([(request, len(rows))], self.decoder, self.decoder.device)
                rows.copy_(self.decoder.head(self.decoder.body(batch, self._pool.memory)))
                request.cached += len(rows)
        finally:
            self._pool.give_back(request.blocks)
        return logits

    def _example_batch(self, tokens: int, cached: int = 0) -> Batch:
        length = cached + tokens
        request = Request([0] * length, length, cached=cached, blocks=list(range(blocks_for(length))))
        return batching.batch_of([(request, tokens)], self.decoder.device)

    def _stream_tokens(self, prompt: Any, options: Options) -> Iterator[int]:
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return self._start([self._chat_ids(prompt) if is_chat else self._token_ids(prompt)], options)[1]

    def _start(self, prompts: list[list[int]], options: Options) -> tuple[list[Request], Iterator[int]]:
        """Checks everything at once; the work is done as the iterator is read."""
        for name in options.keys() - Options.__optional_keys__:
            raise AtbError(f"{name}: not an option; expected {', '.join(Options.__annotations__)}")
        with validating("generate"):
            sampling = TypeAdapter(Sampling).validate_python(options)
        wanted = options.get("max_new_tokens")
        valid = wanted is None or (isinstance(wanted, int | np.integer) and wanted >= 0)
        expect(valid, "max_new_tokens", "an int of at least 0", repr(wanted))

        # Ranks must draw the same tokens, so without a seed they all take the first one's.
        fresh = poll(self.decoder._ranks, self.decoder.device, secrets.randbits(63))[0]
        requests, repeats = list[Request](), Counter[tuple[int, ...]]()
        for ids in prompts:
            room = min(self._config.context_length, self._pool.blocks * BLOCK_SIZE) - len(ids)
            new = max(min(_DEFAULT_NEW_TOKENS, room), 1) if wanted is None else wanted
            self._check_room(len(ids), new)
            # A prompt draws the same numbers alone and in a batch, but each copy of it draws its own.
            repeats[tuple(ids)] += 1
            seed = [fresh, len(requests)] if sampling.seed is None else [sampling.seed, repeats[tuple(ids)]]
            requests.append(Request(list(ids), len(ids) + new, np.random.default_rng(seed)))
        end_tokens = frozenset() if options.get("ignore_eos") else self._end_tokens
        return requests, batching.generate(self._stepper, self._pool, requests, sampling, end_tokens)

    def _check_room(self, prompt: int, new: int) -> None:
        asked, context = f"{prompt} prompt tokens and {new} new ones", self._config.context_length
        if prompt + new > context:
            raise AtbError(f"{asked} exceed the model's context of {context} (max_position_embeddings in config.json)")
        if (blocks := blocks_for(prompt + new)) > self._pool.blocks:
            held, needed = self._pool.blocks * BLOCK_SIZE, blocks * self._pool.block_bytes
            raise AtbError(f"{asked} exceed the KV memory of {held} tokens; raise kv_cache_bytes to {needed}")

    def _chat_ids(self, messages: str | Messages) -> list[int]:
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        listed = isinstance(messages, Sequence) and messages
        expect(listed, "messages", "a string or a list of messages", reprlib.repr(messages))
        for message in messages:
            valid = isinstance(message, Mapping) and message.keys() >= {"role", "content"}
            expect(valid, "messages", "dicts with a role and a content", repr(message))
        return self._token_ids(self._text.encode_chat(messages))

    def _token_ids(self, prompt: Any) -> list[int]:
        ids = self._text.encode(prompt) if isinstance(prompt, str) else _integers(prompt)
        expect(ids, "prompt", "at least one token", "none")
        for token in (min(ids), max(ids)):
            expect(
                0 <= token < self._config.vocab_size, "prompt", f"token ids in [0, {self._config.vocab_size})", token
            )
        return ids


def _integers(prompt: Any) -> list[int]:
    with suppress(TypeError):
        if not isinstance(prompt, bytes | bytearray):  # which would pass for ids
            return [operator.index(token) for token in prompt]
    raise AtbError(f"prompt: expected a string or a list of token ids, got {type(prompt).__name__}")


def _end_tokens(folder: Path) -> frozenset[int]:
    for name in ("generation_config.json", "config.json"):
        if (ids := read_json(folder / name, optional=True).get("eos_token_id")) is not None:
            with validating(f"{name}: eos_token_id"):
                return TypeAdapter(frozenset[int]).validate_python(ids if isinstance(ids, list) else [ids])
    return frozenset()
