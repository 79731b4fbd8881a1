"""Encode dictionary text as token vectors: documents of about 100 rows of 128, and queries of 32 rows.

A ColBERT checkpoint has its own projection and markers. Any other BERT-like encoder's states are projected on 128
random orthogonal directions. Either way, each row is then scaled to unit length.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from benchmarks import real_corpus

DIM, QUERY_ROWS = 128, 32
LENGTHS = (60, 140)  # of documents, drawn evenly
HELD_OUT_ONE_IN = 100  # of the passages, to make queries from


class TokenVectors(NamedTuple):
    """Documents and queries. A folder holds them as a .npy file for each field."""

    vectors: np.ndarray  # float16 [lengths.sum(), dim]
    lengths: np.ndarray  # of the documents
    queries: np.ndarray  # float16 [queries, rows, dim]

    def first(self, documents: int) -> Self:
        return self._replace(vectors=self.vectors[: self.lengths[:documents].sum()], lengths=self.lengths[:documents])

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, array in self._asdict().items():
            np.save(folder / name, array)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(*(np.load(folder / f"{name}.npy") for name in cls._fields))


class Encoder(NamedTuple):
    model: Any  # from transformers
    tokenizer: Any  # from tokenizers
    projection: torch.Tensor | None = None  # ColBERT's, [DIM, hidden size]

    @classmethod
    def from_hub(cls, name: str) -> "Encoder":
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open
        from tokenizers import Tokenizer
        from transformers import AutoModel

        with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as weights:
            is_colbert = "linear.weight" in list(weights.keys())
            projection = weights.get_tensor("linear.weight") if is_colbert else None
        return cls(
            AutoModel.from_pretrained(name), Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), projection
        )

    def encode(self, texts: Sequence[np.ndarray], device: str) -> list[torch.Tensor]:
        """A float16 matrix for each array of token ids. Texts of one length go together, so none is padded."""
        model, lengths = self.model.eval().to(device), np.array([len(text) for text in texts])
        random = torch.randn(model.config.hidden_size, DIM, generator=torch.Generator().manual_seed(0))
        projection = (torch.linalg.qr(random)[0] if self.projection is None else self.projection.T).to(device)
        found: dict[int, torch.Tensor] = {}
        for length in np.unique(lengths):
            same = np.flatnonzero(lengths == length)
            for some in np.array_split(same, 1 + len(same) // (32 if device == "cpu" else 2048)):
                ids = torch.from_numpy(np.stack([texts[at] for at in some])).to(device)
                with torch.no_grad(), torch.autocast(device, torch.float16, enabled=device != "cpu"):
                    rows = model(ids).last_hidden_state @ projection
                found |= zip(some.tolist(), torch.nn.functional.normalize(rows.float(), dim=2).half(), strict=True)
        return [found[at] for at in range(len(texts))]


def token_vectors(encoder: Encoder, passages: list[str], documents: int, queries: int) -> TokenVectors:
    """Documents, which are evenly spaced runs of the passages' tokens, and queries, which are runs of held-out ones.

    ColBERT's queries are short, and filled with masks, as it was trained. They are made on a GPU if there is one.
    """
    tokenizer, is_colbert, rng = encoder.tokenizer, encoder.projection is not None, np.random.default_rng(0)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def tokens(lines: list[str]) -> np.ndarray:
        joined = [" ".join(lines[at : at + 100]) for at in range(0, len(lines), 100)]
        return np.concatenate([each.ids for each in tokenizer.encode_batch(joined, add_special_tokens=False)])

    def runs(stream: np.ndarray, lengths: np.ndarray, marker: str) -> list[np.ndarray]:
        head = [tokenizer.token_to_id(name) for name in ("[CLS]", marker)[: 1 + is_colbert]]
        starts, end = (
            np.linspace(0, len(stream) - max(lengths), len(lengths), dtype=int),
            tokenizer.token_to_id("[SEP]"),
        )
        bodies = (stream[at : at + size - len(head) - 1] for at, size in zip(starts, lengths, strict=True))
        return [np.concatenate([head, body, [end]]) for body in bodies]

    kept = [line for at, line in enumerate(passages) if at % HELD_OUT_ONE_IN]
    texts = runs(tokens(kept), rng.integers(*LENGTHS, documents, endpoint=True), "[unused1]")
    asked = runs(tokens(passages[::HELD_OUT_ONE_IN]), np.full(queries, 12 if is_colbert else QUERY_ROWS), "[unused0]")
    asked = [np.pad(ids, (0, QUERY_ROWS - len(ids)), constant_values=tokenizer.token_to_id("[MASK]")) for ids in asked]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vectors, rows = torch.cat(encoder.encode(texts, device)), torch.stack(encoder.encode(asked, device))
    return TokenVectors(vectors.cpu().numpy(), np.array([len(text) for text in texts]), rows.cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.token_vectors", description=__doc__)
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name")
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--queries", type=int, default=1024)
    parser.add_argument("--share", type=Path, default=Path("/usr/share"), help="where the dictionaries are installed")
    options = parser.parse_args()
    encoder, passages = Encoder.from_hub(options.model), real_corpus.passages(options.share)
    token_vectors(encoder, passages, options.documents, options.queries).save(options.output)


if __name__ == "__main__":
    main()
