"""The CLOCK (second chance) policy that picks the cache slots to evict.

A slot's *stamp* is the tick of its last use, a multiple of `TICK`, plus three flags.
"""

import numpy as np

from distembed_kernels.cpu import simd

DIRTY, ARRIVING, REUSED = 1, 2, 4
TICK = 8
_FLAGS = TICK - 1


@simd.jit
def touch(stamps: np.ndarray, slots: np.ndarray, stamp: int, distinct: np.ndarray) -> tuple[int, int]:
    """Marks cache slots as just used, with the time and flags of `stamp`, and lists each once in `distinct`.
    Slots of -1 are skipped.

    Returns the union of the flags that they had, and the number of distinct slots.
    """
    seen = count = 0
    for slot in slots:
        if slot >= 0:
            old = stamps[np.uint64(slot)]
            stamps[np.uint64(slot)], distinct[np.uint64(count)] = (old & _FLAGS) | stamp, slot
            seen, count = seen | old, count + (old < (stamp & ~_FLAGS))
    return seen & _FLAGS, count


@simd.jit
def sweep(stamps: np.ndarray, hand: int, keep_from: int, victims: np.ndarray) -> tuple[int, int]:
    """Fills `victims` with slots last used before tick `keep_from`. A slot that was reused is spared once.

    Returns how many it found, and the new position of the clock's hand.
    """
    found = 0
    for _ in range(2 * len(stamps)):
        if found == len(victims):
            break
        if 0 <= stamps[hand] < keep_from:
            if stamps[hand] & REUSED:
                stamps[hand] &= ~REUSED
            else:
                victims[found], stamps[hand] = hand, ~stamps[hand]  # negative, so the second lap passes it
                found += 1
        hand = hand + 1 if hand + 1 < len(stamps) else 0
    for slot in victims[:found]:
        stamps[slot] = ~stamps[slot]
    return found, hand
