"""`/v1/embeddings`: sentence-transformers around an accelerated model."""

import base64
import threading
from typing import Any

import numpy as np
from fastapi import Request, Response
from sentence_transformers import SentenceTransformer

from fuseline.dropin import accelerate
from fuseline.errors import FuselineError
from fuseline.runtime.text.tokenizer import PromptTooLong
from fuseline.serve.errors import ApiError, json_response
from fuseline.serve.options import Options
from fuseline.serve.protocol import EmbeddingRequest
from fuseline.serve.service import Service

_BATCH = 32


class EmbeddingService(Service):
    def __init__(self, options: Options) -> None:
        super().__init__(options.served_name, 1, 1 + options.max_waiting)
        try:
            model: Any = SentenceTransformer(
                options.model,
                device="cpu",
                trust_remote_code=False,
                model_kwargs={"use_kernels": False},
            )
        except (OSError, ValueError, ImportError) as error:
            raise FuselineError(f"Cannot load '{options.model}' for embeddings: {error}") from error
        self._batch, own = options.max_batch or _BATCH, model.max_seq_length
        self._length = model.max_seq_length = options.max_length or min(own, options.LONGEST)
        self._longest_token = max(map(len, model.tokenizer.get_vocab()))
        self._prompt: str = model.prompts.get(model.default_prompt_name) or ""
        self._model = accelerate(
            model, max_batch=self._batch, max_length=self._length, **options.for_compile()
        )
        longest = "a " * self._length  # which is cut to the length
        self._size: int = self._encode([longest, "b"][: self._batch]).shape[1]
        self._encode(["a"])
        self.endpoints["/v1/embeddings"] = self._endpoint

    async def _endpoint(self, request: Request) -> Response:
        body = await request.body()
        return await self.run(lambda abandoned: self._embed(body, abandoned))

    def _embed(self, body: bytes, abandoned: threading.Event) -> Response:
        request = EmbeddingRequest.parse(body)
        self.check_name(request.model)
        if request.dimensions not in (None, self._size):
            raise ApiError(f"The model's embeddings have {self._size} dimensions.", "dimensions")
        lengths = [self._count(x, n) for n, x in enumerate(request.input)]
        vectors, order = np.empty((len(lengths), self._size), "<f4"), np.argsort(lengths)
        for start in range(0, len(order), self._batch):
            if abandoned.is_set():
                raise FuselineError("The client has left.")
            batch = order[start : start + self._batch]
            vectors[batch] = self._encode([request.input[n] for n in batch])
        is_packed = request.encoding_format == "base64"
        rows = (
            base64.b64encode(x.tobytes()).decode() if is_packed else x.tolist() for x in vectors
        )
        self.metrics.prompt_tokens.inc(tokens := sum(lengths))
        return json_response(
            {
                "object": "list",
                "model": self.name,
                "data": [
                    {"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(rows)
                ],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )

    def _count(self, text: str, index: int) -> int:
        """Refuses a text that sentence-transformers would cut short in silence."""
        if len(text) <= self._length * self._longest_token:
            count = len(self._model.tokenizer(self._prompt + text, verbose=False)["input_ids"])
            if count <= self._length:
                return count
        raise PromptTooLong(
            f"Input {index} is over the {self._length} tokens that the model takes."
        )

    def _encode(self, texts: list[str]) -> Any:
        return self._model.encode(texts, batch_size=self._batch, show_progress_bar=False)
