"""The CLOCK (second chance) policy that picks the cache slots to evict. A slot's *stamp* is the time of its
last use, a multiple of `TICK`, plus the flags `DIRTY`, `ARRIVING` and `REUSED` in the low bits.
"""

import numpy as np

from distembed_kernels.cpu import simd

DIRTY, ARRIVING, REUSED = 1, 2, 4
TICK = 8
_FLAGS = TICK - 1


@simd.jit
def touch(stamps: np.ndarray, slots: np.ndarray, stamp: int, distinct: np.ndarray) -> tuple[int, int]:
    """Records a use of `slots`: sets their time to that of `stamp`, and adds its flags. Skips slots of -1.

    The slots not yet used at that time are listed, once each, in `distinct`. Returns the union of all the
    slots' previous flags, and how many were listed.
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
    """Fills `victims` with slots last used before the time `keep_from`, scanning from `hand`. A slot flagged
    `REUSED` loses that flag instead, which is its second chance.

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
