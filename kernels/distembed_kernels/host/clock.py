"""The clock that picks cache slots to reuse. A slot's mark is the tick of its last use, above three flags."""

import numpy as np

from distembed_kernels.cpu import simd

DIRTY, ARRIVING, REUSED = 1, 2, 4
TICK = 8
_FLAGS = TICK - 1


@simd.jit
def touch(marks: np.ndarray, slots: np.ndarray, mark: int, distinct: np.ndarray) -> tuple[int, int]:
    """Gives the slots that are not -1 the new tick and the flags of `mark`, and lists each in `distinct`.
    Returns all flags that they had, and how many they are."""
    seen = count = 0
    for slot in slots:
        if slot >= 0:
            old = marks[np.uint64(slot)]
            marks[np.uint64(slot)], distinct[np.uint64(count)] = (old & _FLAGS) | mark, slot
            seen, count = seen | old, count + (old < (mark & ~_FLAGS))
    return seen & _FLAGS, count


@simd.jit
def sweep(marks: np.ndarray, hand: int, keep_from: int, victims: np.ndarray) -> tuple[int, int]:
    """Fills `victims` with slots last used before tick `keep_from`, sparing once those that were reused.
    Returns how many it found, and the new hand."""
    found = 0
    for _ in range(2 * len(marks)):
        if found == len(victims):
            break
        if 0 <= marks[hand] < keep_from:
            if marks[hand] & REUSED:
                marks[hand] &= ~REUSED
            else:
                victims[found], marks[hand] = hand, ~marks[hand]  # negative, so the second lap passes it
                found += 1
        hand = hand + 1 if hand + 1 < len(marks) else 0
    for slot in victims[:found]:
        marks[slot] = ~marks[slot]
    return found, hand
