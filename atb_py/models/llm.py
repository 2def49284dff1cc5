"""LLM: text in, text out."""

import os
import secrets
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Unpack, overload

import numpy as np
import torch
from torch.distributed import ProcessGroup

from atb_py.errors import AtbError, expect, naming
from atb_py.models.checkpoints.adapters import find_base
from atb_py.models.checkpoints.hub import Name
from atb_py.models.checkpoints.sources import find_source
from atb_py.models.decoder import Batch, Decoder
from atb_py.models.families.lora import LoraBatch, LoraStack
from atb_py.models.generation import prompts as reading
from atb_py.models.generation.adapter_cache import AdapterCache
from atb_py.models.generation.batching import Run, split
from atb_py.models.generation.drafting import Drafter, Lookup, SmallModel
from atb_py.models.generation.grammar import Grammars
from atb_py.models.generation.kv_pool import KVPool
from atb_py.models.generation.options import Options, check_options
from atb_py.models.generation.prompts import Messages, Prompt, Prompts
from atb_py.models.generation.request import Request, Result
from atb_py.models.generation.scheduler import Scheduler
from atb_py.models.generation.stepping import load_before_sizing, stepper_for
from atb_py.models.generation.turns import Turns
from atb_py.models.peers import poll
from atb_py.models.progress import progress_bar
from atb_py.models.text.continuation import Continuation
from atb_py.models.text.folder_tokenizer import has_tokenizer
from atb_py.models.text.tokenizer import text_of

Tools = Sequence[Any] | None
Variables = Mapping[str, Any] | None

_DEFAULT_NEW_TOKENS = 256
_FIRST_TOKENS = 13  # of the first plan. With one, a view might spare a copy that more need, and tie the program to one
_PADDING = 0.01  # of a vocabulary: models that share a tokenizer may differ by this much


class LLM:
    """A language model with its tokenizer, its KV memory and a scheduler, which batches the prompts of all threads.

    >>> llm = atb.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")  # needs a model
    >>> llm.chat("What is the capital of France?").text
    'The capital of France is Paris.'
    >>> llm.logits([504, 3575, 282]).shape
    torch.Size([3, 49152])
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        kv_cache_bytes: int | None = None,
        kv_cache_dtype: str | torch.dtype | None = None,
        tensor_parallel: int | ProcessGroup = 1,
        precision: str = "fast",
        revision: str | None = None,
        speculate: "str | os.PathLike[str] | LLM | None" = None,
        enable_prefix_caching: bool = True,
        _expects_text: bool = False,
    ) -> None:
        """Loads a decoder that transformers defines, from a hub name, a folder or a GGUF file.

        `dtype` is that of the weights and the KV cache, by default the checkpoint's. `quantize` is "int8" or "int4".
        The KV cache defaults to room for 64 full contexts, within a quarter of the memory that the process may have.
        On CPU, `kv_cache_dtype="int8"` holds it in bytes, with a scale for each head of each token.
        `tensor_parallel` splits the model over that many of torchrun's processes, which must all make the same calls.
        With `precision="fast"`, a product may round its inputs to bf16, or to int8 for integer weights, where the
        processor gains by that. "exact" never does. An fp32 model that is not quantized is always exact.
        `speculate` is "lookup" or a smaller model. On CPU, neither that nor prefix caching changes any token.
        """
        expect(type(enable_prefix_caching) is bool, "enable_prefix_caching", "a bool", repr(enable_prefix_caching))
        own = find_source(model, revision)
        base, weights = find_base(own.path) or (model, own)
        self._named_ends = own.end_tokens() | weights.end_tokens()
        options: dict[str, Any] = {"device": device, "dtype": dtype, "quantize": quantize, "precision": precision}
        options["kv_cache_dtype"] = kv_cache_dtype
        with progress_bar("Loading", " tensors") as progress:
            self.decoder = Decoder._read(weights, tensor_parallel=tensor_parallel, _progress=progress, **options)
            self._config = self.decoder._config
            source = (model, own) if has_tokenizer(own.path) else (base, weights)
            self._text = text_of(*source, self._config.context_length)
            self._prompts, self._adapters = Prompts(self._config, self._text), AdapterCache(self.decoder, own.path)
            with self._text.loading() if _expects_text else nullcontext():
                load_before_sizing(self.decoder)
                with naming("speculate"):
                    draft = self._draft_model(speculate, options)
                self._pool = KVPool(self.decoder, kv_cache_bytes, reuse=enable_prefix_caching)
                self._stepper = stepper_for(self.decoder, self._pool)
                with naming("speculate"):
                    drafter = self._drafter(speculate, draft)
                # A damaged checkpoint should fail here.
                self._stepper.plan(_FIRST_TOKENS, *self._own_adapter(_FIRST_TOKENS))
        self._turns = Turns(Scheduler(self._stepper, drafter))

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer of the model. It loads on first use."""
        return self._text.tokenizer

    def generate(self, prompts: str | Sequence[Prompt], **options: Unpack[Options]) -> list[Result]:
        """Continues each prompt, a string or a list of token ids. A result does not depend on the other prompts."""
        requests = self._requests([*map(self._prompts.token_ids, reading.listed(prompts))], options)
        with self._turns.running(requests), progress_bar("Generating", " prompts", shown=len(requests) > 1) as progress:
            for done, request in enumerate(requests):
                # `progress` gives None, so the bar is drawn between steps and never ends the wait.
                self._turns.wait(request, partial(progress, done, len(requests)))
        return [request.result() for request in requests]

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Messages,
        *,
        tools: Tools = None,
        chat_template_kwargs: Variables = None,
        **options: Unpack[Options],
    ) -> Result: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Messages],
        *,
        tools: Tools = None,
        chat_template_kwargs: Variables = None,
        **options: Unpack[Options],
    ) -> list[Result]: ...
    def chat(
        self, messages: Any, *, tools: Tools = None, chat_template_kwargs: Variables = None, **options: Unpack[Options]
    ) -> Result | list[Result]:
        """Answers a user's message, or a conversation of {"role": ..., "content": ...}, by the chat template.

        A list of conversations gives a list of results.
        """
        many = reading.is_many_conversations(messages)
        prompts = [
            self._prompts.chat_ids(one, tools, chat_template_kwargs) for one in (messages if many else [messages])
        ]
        results = self.generate(prompts, **options)
        return results if many else results[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        *,
        tools: Tools = None,
        chat_template_kwargs: Variables = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Yields pieces that join up to the result's text. A list of messages goes through the chat template."""
        return self._pieces(self._streamed(prompt, options, tools, chat_template_kwargs))

    def logits(self, token_ids: Prompt, *, lora: Name | None = None) -> torch.Tensor:
        """fp32 [T, vocabulary]: row t scores the token after token t."""
        ids, [adapter] = self._prompts.token_ids(token_ids), self._adapters.for_each(lora, 1)
        self._check_room(len(ids), 0)
        with torch.inference_mode(False):  # another thread may be the one to fill it
            scores = torch.empty(len(ids), self._config.vocab_size, dtype=torch.float32, device=self.decoder.device)
        request = Request(ids, limit=len(ids), adapter=adapter, scores=scores)
        with self._turns.running([request]):
            self._turns.wait(request)
        return scores

    def _streamed(self, prompt: Any, options: Options, tools: Tools = None, variables: Variables = None) -> Request:
        if reading.is_conversation(prompt):
            ids = self._prompts.chat_ids(prompt, tools, variables)
        else:
            expect(not (tools or variables), "prompt", "a list of messages, for the chat template", "a plain prompt")
            ids = self._prompts.token_ids(prompt)
        return self._requests([ids], options, streamed=True)[0]

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        given = 0

        def has_more() -> bool:
            return len(request.certain_text) > given

        with self._turns.running([request]):
            while True:
                self._turns.wait(request, has_more)
                ended = request.finish_reason is not None  # read once, as another thread may be stepping
                if piece := (request.result().text if ended else request.certain_text)[given:]:
                    given += len(piece)
                    yield piece
                if ended:
                    return

    def _steps(self, prompts: list[list[int]], count: int) -> Iterator[list[int]]:
        """Each prompt's next greedy token, `count` times over, for those who time the loop."""
        requests = self._requests(prompts, {"max_new_tokens": count, "ignore_eos": True})
        with self._turns.running(requests):
            for i in range(count):
                for request in requests:
                    self._turns.wait(request, partial(request.has_generated, i + 1))
                yield [request.tokens[request.prompt_length + i] for request in requests]

    def _requests(self, prompts: list[list[int]], options: Options, *, streamed: bool = False) -> list[Request]:
        """Checks everything before any work is done."""
        settings = check_options(options, self._config.vocab_size)
        ending, seed = settings.ending, settings.sampling.seed
        limits = [self._limit(len(ids), ending.max_new_tokens) for ids in prompts]
        adapters = self._adapters.for_each(options.get("lora"), len(prompts))
        schema, regex = options.get("json_schema"), options.get("regex")
        grammar = None if schema is None and regex is None else self._grammars.compile(schema, regex)
        has_text = self._text.has_tokenizer or streamed or ending.stop
        end_tokens = ending.stop_token_ids | (frozenset() if ending.ignore_eos else self._end_tokens)

        # Ranks must draw the same tokens, so without a seed they all take the first one's.
        fresh = poll(self.decoder._ranks, self.decoder.device, secrets.randbits(63))[0]
        requests, repeats = list[Request](), Counter[object]()
        for ids, limit, adapter in zip(prompts, limits, adapters, strict=True):
            # A prompt draws the same numbers alone and in a batch, but each copy of it draws its own.
            repeats[key := (tuple(ids), adapter and adapter.identity)] += 1
            request = Request(
                list(ids),
                limit=limit,
                settings=settings,
                random=np.random.default_rng([fresh, len(requests)] if seed is None else [seed, repeats[key]]),
                end_tokens=end_tokens,
                adapter=adapter,
                grammar=grammar and grammar.fork(),
                text=Continuation(self._text, ids, ending.stop) if has_text else None,
                streamed=streamed,
            )
            requests.append(request)
        return requests

    def _limit(self, prompt: int, new: int | None) -> int:
        if new is None:
            room = self._pool.longest - prompt
            new = max(min(_DEFAULT_NEW_TOKENS, room), 1)
        self._check_room(prompt, new)
        return prompt + new

    def _check_room(self, prompt: int, new: int) -> None:
        asked, context = f"{prompt} prompt tokens and {new} new ones", self._config.context_length
        if prompt + new > context:
            raise AtbError(f"{asked} exceed the model's context of {context} (max_position_embeddings in config.json)")
        if prompt + new > (held := self._pool.longest):
            needed = self._pool.layout.bytes_for(prompt + new)
            raise AtbError(f"{asked} exceed the KV memory of {held} tokens; raise kv_cache_bytes to {needed}")

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        own = self.tokenizer.eos_token_id if self._text.has_tokenizer else None
        return self._named_ends if own is None else self._named_ends | {own}

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self._config.vocab_size, self._end_tokens)

    def _draft_model(self, speculate: Any, options: Mapping[str, Any]) -> Decoder | None:
        if speculate is None or (isinstance(speculate, str) and speculate == "lookup"):
            return None
        small = speculate.decoder if isinstance(speculate, LLM) else Decoder.load(speculate, **options)
        ours, theirs = self._config.vocab_size, small._config.vocab_size
        expect(abs(ours - theirs) <= _PADDING * ours, "vocab_size", f"about {ours}, as of the same tokenizer", theirs)
        load_before_sizing(small)
        return small

    def _drafter(self, speculate: Any, small: Decoder | None) -> Drafter | None:
        """None where either model has states, as a wrong guess could not be taken back."""
        specs = (*self.decoder.layer_specs, *(small.layer_specs if small else ()))
        if speculate is None or any(spec.states for spec in specs):
            return None
        return SmallModel(small, self._config.vocab_size, self._pool) if small else Lookup()

    def _example(self, tokens: list[int], cached: int = 0) -> tuple[Batch, dict[str, torch.Tensor]]:
        """A step's first argument, and those that go by name, over the start of the memory."""
        columns = self._stepper.columns([Run.example(self._pool.layout, tokens, cached)])
        return split({name: column.to(self.decoder.device) for name, column in columns.items()})

    def _example_batch(self, tokens: int, cached: int = 0) -> Batch:
        return self._example([0] * tokens, cached)[0]

    def _own_adapter(self, tokens: int) -> list[LoraBatch]:
        """A step's last argument, if the model's folder has an adapter."""
        lora = LoraStack(self.decoder.device).batch([self._adapters.default], [tokens])
        return [lora] if lora else []
