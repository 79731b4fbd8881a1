"""Sentence embeddings from a small public model, on the CPU. Needs the `demo` extra."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sluicedb import extras

MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model_quantized.onnx"  # 8-bit weights: a 23 MB download, against 90 MB for float32
BATCH = 32


class Embedder:
    """Downloads the model into the Hugging Face cache on first use. `threads=0` means one a core."""

    def __init__(self, *, threads: int = 0) -> None:
        with extras.importing("demo"):
            import onnxruntime
            from huggingface_hub import hf_hub_download
            from tokenizers import Padding, Tokenizer
        try:
            words, weights = (hf_hub_download(MODEL, name) for name in ("tokenizer.json", WEIGHTS))
        except OSError as error:
            raise OSError(f"could not get {MODEL} from the Hugging Face Hub: {error}") from error
        self._tokenizer, self._padding = Tokenizer.from_file(words).compile(), Padding()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads leave their cores free
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self.dim: int = self._session.get_outputs()[0].shape[-1]

    def embed(self, texts: Sequence[str], advance: Callable[[int], object] | None = None) -> NDArray[np.float32]:
        """A unit vector for each text, from its first 128 tokens. `advance` is told the size of each finished batch."""
        vectors = np.empty((len(texts), self.dim), np.float32)
        by_length = np.argsort([-len(text) for text in texts], kind="stable")  # similar lengths need little padding
        for start in range(0, len(texts), BATCH):
            rows = by_length[start : start + BATCH]
            vectors[rows] = self._embed_batch([texts[row] for row in rows])
            if advance:
                advance(len(rows))
        return vectors

    def _embed_batch(self, texts: Sequence[str]) -> NDArray[np.float32]:
        encodings = self._tokenizer.encode_batch(texts, padding=self._padding)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self._session.run(["last_hidden_state"], inputs)
        pooled: NDArray[np.float32] = np.einsum("btd,bt->bd", tokens, mask.astype(np.float32))
        pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
        return pooled
