"""A served dynamic table on an accelerator: its results, and what a lookup costs the host."""

import torch

import distembed as de
from tests.support import stand_in
from tests.support.dynamic_serving import batch_of


def serve(group, device, dynamic):
    """Gives two ids the rows [1, 2] and [3, 4], and looks them up beside an id that was never trained."""
    first, second, unseen = (2**63 - 1, -1, 0) if dynamic else (7, 8, 0)
    config = de.EmbeddingBagConfig(50, 2, "t", weight_init_min=0.0, weight_init_max=0.0, dynamic=dynamic)
    model = de.shard(de.EmbeddingBagCollection([config], device="meta"), group=group, device=device)
    optimizer = de.optim.SGD(model, lr=1.0)
    output = model(batch_of({"t": [[first], [second]]}).to(device)).values()
    output.backward(-torch.tensor([[1.0, 2], [3, 4]]).to(device))
    optimizer.step()
    served = de.quantize(model, de.DataType.FP16)
    served.load_state_dict(served.state_dict())
    batch = batch_of({"t": [[first, unseen, second], [unseen], [second]]}).to(device)
    return served, batch


def results(group, device):
    served, batch = serve(group, device, de.Dynamic())
    return served(batch).values()


def traces(group, device):
    found = []
    for dynamic in None, de.Dynamic():
        served, batch = serve(group, device, dynamic)
        served(batch)
        with stand_in.watch() as trace:
            served(batch)
        found.append(trace)
    return found


def test_raw_ids_find_their_rows(on_device):
    assert on_device(1, results)[0].tolist() == [[4, 6], [0, 0], [3, 4]]


def test_the_host_waits_no_more_than_for_a_fixed_table(on_stand_in):
    ((fixed, dynamic),) = on_stand_in(1, traces)
    assert dynamic.waits.total() == fixed.waits.total() == 1, dynamic.waits
