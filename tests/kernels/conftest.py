from importlib import import_module

import pytest
import torch

OPS_BY_ADDRESS = {name: name for name in ("lookup", "weight_grad", "update")}
OPS_BY_ADDRESS |= {"find": "id_index", "admit": "id_index", "reset_rows": "new_rows"}


@pytest.fixture(autouse=True)
def sanitized(request, monkeypatch):
    """Every test on the interpreted backend also checks bounds, alignment and races."""
    on_triton = (
        getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend") == "triton"
    )
    if not on_triton or torch.cuda.is_available():
        yield
        return
    from tests.support import sanitizer

    reachable = []  # tables, their state and indexes, and gradients, which kernels find by address
    for name, package in OPS_BY_ADDRESS.items():
        module = import_module(f"distembed_kernels.{package}.gpu")

        def launcher(described, *arguments, original=getattr(module, name)):  # noqa: B008
            reachable[:] = [described[number] for number in range(len(described))]
            return original(described, *arguments)

        monkeypatch.setattr(module, name, launcher)
    summing = import_module("distembed_kernels.sum_by_row.gpu")

    def sum_by_row(tables, bags, segments, grads, *arguments, original=summing.sum_by_row):
        reachable[:] = grads
        return original(tables, bags, segments, grads, *arguments)

    monkeypatch.setattr(summing, "sum_by_row", sum_by_row)
    with sanitizer.watch(reachable):
        yield
