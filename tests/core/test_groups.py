import time
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore

from distembed.groups import _unused_part


def test_restarted_ranks_agree_on_a_part_of_the_store_that_dead_ones_never_used():
    store = TCPStore("127.0.0.1", 0, is_master=True)
    clients = {rank: TCPStore("127.0.0.1", store.port) for rank in (1, 2)}
    store.set("attempt", "cut short")
    store.add("cut short/1", 1)
    with ThreadPoolExecutor(3) as pool:
        for attempt in ("first", "second"):
            early = [pool.submit(_unused_part, client, rank, 3) for rank, client in clients.items()]
            time.sleep(0.1)  # they meet the last attempt's name first
            parts = [_unused_part(store, 0, 3), *(future.result() for future in early)]
            assert not parts[0].check(["address"])
            parts[0].set("address", attempt)
            assert [part.get("address").decode() for part in parts] == [attempt] * 3
