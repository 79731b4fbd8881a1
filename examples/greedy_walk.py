"""Walk from row to nearest row, never visiting one twice.

On a GPU no step waits for the host: the hit, the set of visited rows and the next query all stay on the GPU.

    python examples/greedy_walk.py [cpu|cuda]
"""

import sys

import torch

import sluicedb as sdb


def walk(index: sdb.Index, vectors: torch.Tensor, start: int, length: int) -> torch.Tensor:
    """The first `length` rows of the walk. `vectors` are the index's rows, on its device."""
    searcher, visited = index.searcher(batch=1, k=1), index.row_set()
    path = [torch.tensor([start], device=vectors.device)]
    for _ in range(min(length, len(index)) - 1):
        visited.add(path[-1])
        hits = searcher(vectors[path[-1]], exclude=visited)
        path.append(hits.ids[0].clone())  # the next call overwrites the hits
    return torch.cat(path)


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu") -> None:
    vectors = torch.randn(20_000, 384, dtype=torch.float16, device=device)
    index = sdb.Index.build(vectors, device=device)
    print(*walk(index, vectors, start=0, length=12).tolist(), sep=" -> ")


if __name__ == "__main__":
    main(*sys.argv[1:])
