"""Finds the embeddings and linear layers of a model that hold one matrix."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

Pairs = Mapping[str, str] | Iterable[tuple[str, str]]
Tie = tuple[list[nn.Embedding], list[nn.Linear]]


def find_ties(model: nn.Module) -> list[Tie]:
    """Pairs by shape and values. Embeddings with one parameter, as in encoder-decoders, count as one."""
    names = {module: name for name, module in model.named_modules()}
    tables: dict[Tensor, list[nn.Embedding]] = {}
    for module in names:
        if isinstance(module, nn.Embedding):
            tables.setdefault(module.weight, []).append(module)
    linears = [module for module in names if isinstance(module, nn.Linear)]
    ties: list[Tie] = []
    for weight, embeddings in tables.items():
        heads = [linear for linear in linears if _same(weight, linear.weight)]
        rivals = [others[0] for others, taken in ties if taken[0] in heads]
        if len(heads) > 1 or rivals:
            found = ", ".join(repr(names[module]) for module in (*rivals, embeddings[0], *heads))
            raise ValueError(
                f"ambiguous: {found} hold the same matrix; name those to replace, "
                "as in pairs=[(embedding, linear), ...]"
            )
        if heads:
            ties.append((embeddings, heads))
    return ties


def named_ties(model: nn.Module, pairs: Pairs) -> list[Tie]:
    """Checks the user's pairs, and joins those that have a module in common."""
    modules = dict(model.named_modules(remove_duplicate=False))
    ties: list[Tie] = []
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if isinstance(pair, str) or len(pair) != 2:
            raise ValueError(f"pairs: expected (embedding name, linear name), found {pair!r}")
        embedding, linear = modules.get(pair[0]), modules.get(pair[1])
        if not isinstance(embedding, nn.Embedding):
            raise ValueError(f"pairs: expected an nn.Embedding at {pair[0]!r}, found {_kind(embedding)}")
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"pairs: expected an nn.Linear at {pair[1]!r}, found {_kind(linear)}")
        if not _same(embedding.weight, linear.weight):
            raise ValueError(
                f"pairs: {pair[0]!r} {list(embedding.weight.shape)} and {pair[1]!r} "
                f"{list(linear.weight.shape)} must hold the same values on one device"
            )
        embeddings, linears = [embedding], [linear]
        for tie in [tie for tie in ties if embedding in tie[0] or linear in tie[1]]:
            ties.remove(tie)
            embeddings, linears = tie[0] + embeddings, tie[1] + linears
        ties.append((list(dict.fromkeys(embeddings)), list(dict.fromkeys(linears))))
    return ties


def _kind(module: nn.Module | None) -> str:
    return "no module" if module is None else type(module).__name__


@torch.no_grad()
def _same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if nn.parameter.is_lazy(second) or first.shape != second.shape:
        return False
    if first.device != second.device or first.is_meta:
        return False
    # In slices: `allclose` makes several temporaries, and most candidates differ in their first rows.
    slices = zip(first.split(1024), second.split(1024), strict=True)
    return all(torch.allclose(a.float(), b.float(), equal_nan=True) for a, b in slices)
