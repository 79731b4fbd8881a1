"""Find the best k among integer keys, for top-k and for search."""

from sluicedb.backends.cpu.selection.vector_loops import count_above, peak, reaching
from sluicedb.core.arrays import Array
from sluicedb.host.intrinsics import lowest_bit
from sluicedb.host.jit import Integer, helper


@helper
def find_floor(keys: Array, count: int, k: int, most: int, top: Integer) -> tuple[int, int]:
    """Keep the keys above this floor, and this many of those equal to it: between k and `most` in all."""
    high = peak(keys, 0, count, (top, 0))
    low = high if k == 1 else ~peak(keys, 0, count, (top, -1))
    reached, above = count, 0
    while reached > most and low < high:
        middle = (low & high) + ((low ^ high) >> 1)
        found = count_above(keys, count, middle)
        if found >= k:
            low, reached = middle + 1, found
        else:
            high, above = middle, found
    return low, k - above if reached > most else most


@helper
def list_kept(keys: Array, count: int, floor: int, ties: int, places: Array) -> int:
    """List the positions of the keys above `floor`, and of the first `ties` that equal it."""
    kept = 0
    for start in range(0, count, 64):
        word = reaching(keys, start, min(start + 64, count), floor)
        while word:
            at = start + lowest_bit(word)
            word &= word - 1
            tied = keys[at] == floor
            places[kept] = at
            kept += not tied or ties > 0
            ties -= tied
    return kept
