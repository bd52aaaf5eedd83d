from importlib import import_module

import pytest
import torch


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

    reachable = []  # tables and their state, which kernels find by address
    packages = {name: name for name in ("lookup", "weight_grad", "update", "gradient_norm")}
    for name, package in (
        packages | {"find": "id_index", "admit": "id_index", "reset_rows": "new_rows"}
    ).items():
        module = import_module(f"distembed_kernels.{package}.gpu")

        def launcher(*arguments, original=getattr(module, name)):  # noqa: B008
            reachable[:] = arguments
            return original(*arguments)

        monkeypatch.setattr(module, name, launcher)
    with sanitizer.watch(reachable):
        yield
