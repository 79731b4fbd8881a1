"""Sentence embeddings from a small public model, on the CPU. Needs the `demo` extra."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from sluicedb.core import extras
from sluicedb.core.cgroups import usable_cores
from sluicedb.core.errors import StorageError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
TOKENIZER = "tokenizer.json"
WEIGHTS = "onnx/model_quantized.onnx"  # 8-bit weights: a 23 MB download, against 90 MB for float32
MODEL = f"{REPOSITORY}@{REVISION}"  # what a collection records
MODEL_NAMES = (MODEL, REPOSITORY)  # a collection may also name the model without its revision
QUEUED_TEXTS = 1024  # handed to the threads at a time


class Embedder:
    """Turns texts into vectors. It downloads the model into the Hugging Face cache on first use.

    The 8-bit model scales its activations by the extremes of its whole input, so the texts of one batch would change
    each other's vectors. Each text therefore gets a run of its own, on one thread. `threads` runs go side by side;
    0 means one for each usable core.
    """

    def __init__(self, *, threads: int = 0) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft from its import on
        with extras.importing("demo"):
            import onnxruntime
            from huggingface_hub import hf_hub_download, try_to_load_from_cache
            from tokenizers import Tokenizer
        cached = {name: try_to_load_from_cache(REPOSITORY, name, revision=REVISION) for name in (TOKENIZER, WEIGHTS)}
        try:  # `hf_hub_download` would contact the Hub even for a cached file
            tokens, weights = (
                path if isinstance(path, str) else hf_hub_download(REPOSITORY, name, revision=REVISION)
                for name, path in cached.items()
            )
        except OSError as error:
            raise StorageError(f"could not get {MODEL} from the Hugging Face Hub: {error}") from error
        self._tokenizer, self._threads = Tokenizer.from_file(tokens).compile(), threads or usable_cores()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self.dim: int = self._session.get_outputs()[0].shape[-1]

    def embed(self, texts: Sequence[str], advance: Callable[[int], object] | None = None) -> NDArray[np.float32]:
        """A unit vector for each text, from its first 128 tokens. `advance` is called with 1 as each is finished."""
        vectors = np.empty((len(texts), self.dim), np.float32)
        with ThreadPoolExecutor(self._threads) as pool:
            for start in range(0, len(texts), QUEUED_TEXTS):
                for row, vector in enumerate(pool.map(self._vector, texts[start : start + QUEUED_TEXTS]), start):
                    vectors[row] = vector
                    if advance:
                        advance(1)
        return vectors

    def _vector(self, text: str) -> NDArray[np.float32]:
        """Embed one text: the mean of its tokens' vectors, scaled to unit length."""
        ids = np.array([self._tokenizer.encode(text, padding=None).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self._session.run(["last_hidden_state"], inputs)
        pooled: NDArray[np.float32] = tokens[0].sum(axis=0)
        return pooled / np.linalg.norm(pooled)
