"""The engine for any grid on any number of ranks: route ids, look up, return, merge; and its adjoint.

Which collectives run depends only on the plan and on the headers, which every rank sees.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed.engine import route
from distembed.engine.bags import Bags, matrices
from distembed.engine.batch import Batch, read_batch
from distembed.engine.collectives import start_packed
from distembed.engine.inputs import Inputs
from distembed.engine.layout import RELAY, Layout
from distembed.engine.merge import Merge, Reply
from distembed.engine.owner import Owner
from distembed.engine.phases import phase
from distembed.engine.ranks import Ranks
from distembed.engine.settings import Settings
from distembed.engine.spec import Spec
from distembed.errors import InputError
from distembed_kernels.memory import floats

# A header is these words, then a count per slot.
_FAILED, _INTENT, _WEIGHTS_LEARN, _NARROW, _IDS, _SLOTS = range(6)


class Exchange:
    def __init__(self, spec: Spec, owner: Owner, settings: Settings, ranks: Ranks) -> None:
        self.spec, self.owner, self.settings, self.ranks = spec, owner, settings, ranks
        self.cached = owner.cached
        node_size = owner.tables[0].plan.topology.local_world_size
        self.layout = layout = Layout(
            spec, [t.placement for t in owner.tables], ranks.rank, ranks.size, node_size
        )
        numbers = {(shard.table, shard.cell): number for number, shard in enumerate(owner.shards)}
        slots = zip(layout.own.kind, layout.own.table, layout.own.cell, strict=True)
        self.shard_of_slot = np.array(
            [-1 if kind == RELAY else numbers[spec.tables[table], cell] for kind, table, cell in slots],
            np.int64,
        )
        self.kinds = np.full((ranks.size, layout.most_slots), RELAY)  # of the slots that this rank fills
        self.kinds[layout.lanes.rank, layout.slot] = layout.lanes.kind
        self._way_back: dict[object, tuple[Reply, Merge]] = {}
        self._identity = zlib.crc32(spec.to_json().encode())
        self.others = np.arange(ranks.size) != ranks.rank
        self.other_nodes = np.arange(ranks.size) // node_size != ranks.rank // node_size

    def start(self, features: Any, parameters: Sequence[Tensor]) -> "_Call":
        layout, ranks = self.layout, self.ranks
        header, error = np.zeros((ranks.size, _SLOTS + layout.most_slots), np.int64), None
        with phase("route"):
            try:
                batch, request = self._split(features, parameters, header)
            except Exception as caught:  # whatever it is, the other ranks must not be left waiting
                header[:, _FAILED], error = 1, caught
        with phase("send_sizes"):
            heard = ranks.transpose(header)
        self.count(None, np.full(ranks.size, header[0].nbytes))
        if heard[:, _FAILED].any():
            ranks.raise_first(error)
        if (differing := np.flatnonzero(heard[:, _INTENT] != heard[0, _INTENT])).size:
            raise InputError(
                f"ranks 0 and {differing[0]} disagree on the collection to call or on which tables need "
                "gradients; expected the same call, torch.no_grad() and requires_grad_() on every rank"
            )

        dtype = torch.int32 if heard[:, _NARROW].all() else torch.int64
        parts = [part.to(dtype) for part in (request.ids, request.row_ids, request.lengths)]
        if batch.bags.weights is not None:
            parts.append(batch.bags.weights[request.origins])
        counts = heard[:, _SLOTS : _SLOTS + len(layout.own)]
        send = route.payload_sizes(self.kinds, header[:, _SLOTS:], header[:, _IDS])[:, : len(parts)]
        receive = route.payload_sizes(layout.own.kind, counts, heard[:, _IDS])[:, : len(parts)]
        self.count("id_bytes_sent", send[:, :3].sum(1) * dtype.itemsize)
        self.count(None, send[:, 3:].sum(1) * 4)
        with phase("send_ids"):
            payload = start_packed(ranks, parts, send, receive)
        return _Call(self, batch, request, heard, counts, payload)

    def _split(
        self, features: Any, parameters: Sequence[Tensor], header: np.ndarray
    ) -> tuple[Batch, route.Request]:
        """Checks and splits this rank's batch, and describes it in `header`."""
        layout, settings = self.layout, self.settings
        batch = read_batch(self.spec, Inputs.of(features, self.spec.weighted), self.ranks.device)
        batch.check()  # before routing, whose output wrong lengths could make huge
        narrow = settings.narrows(layout.largest_shard, "rows") and settings.narrows(
            len(batch.bags.ids), "ids"
        )
        request = route.split(layout, batch, torch.int32 if narrow else torch.int64)
        self.owner.stats["skipped_ids"] += batch.check(request.faults, settings.skip_bad_ids)

        weights_learn = batch.inputs.weights is not None and batch.inputs.weights.requires_grad
        trainable = tuple(parameter.requires_grad for parameter in parameters)
        differentiable = torch.is_grad_enabled() and (weights_learn or any(trainable))
        header[:, _INTENT] = hash((self._identity, *(trainable if differentiable else ())))
        header[:, _WEIGHTS_LEARN], header[:, _NARROW], header[:, _IDS] = (
            weights_learn,
            narrow,
            request.ids_per_rank,
        )
        header[layout.lanes.rank, _SLOTS + layout.slot] = request.counts
        return batch, request

    def way_back(self, batch: Batch, request: route.Request, counts: np.ndarray) -> tuple[Reply, Merge]:
        """With fixed batch sizes and no gathered rows, it is the last call's."""
        key = counts.tobytes(), request.counts.tobytes(), batch.bags.segments.numpy().tobytes()
        if key not in self._way_back:
            self._way_back = {key: (Reply(self.layout, counts), Merge(self.layout, batch, request))}
        return self._way_back[key]

    def count(self, counter: str | None, bytes_per_rank: np.ndarray) -> None:
        stats, sent = self.owner.stats, int(bytes_per_rank @ self.others)
        stats["bytes_sent"] += sent
        if counter:
            stats[counter] += sent
        if counter == "output_bytes_sent":
            stats["cross_node_output_bytes_sent"] += int(bytes_per_rank @ self.other_nodes)

    def send(self, counter: str, values: Tensor, send: np.ndarray, receive: np.ndarray) -> Tensor:
        if self.settings.comm_dtype is not None and self.ranks.size > 1:
            values = values.to(self.settings.comm_dtype)
        self.count(counter, send * values.element_size())
        return self.ranks.all_to_all(values, send.tolist(), receive.tolist()).float()


class _Call:
    def __init__(
        self,
        engine: Exchange,
        batch: Batch,
        request: route.Request,
        heard: np.ndarray,
        counts: np.ndarray,
        payload: Callable[[], list[Tensor]],
    ) -> None:
        self.engine, self.batch, self.request, self.heard, self.counts = engine, batch, request, heard, counts
        self.reply, self.merge = engine.way_back(batch, request, counts)
        self._payload: Callable[[], list[Tensor]] | Bags = payload
        self.rows: list[Tensor] = []  # the gathered rows, kept for the weights' gradient

    @property
    def bags(self) -> Bags:
        """What the ranks ask of this one; waits for their ids."""
        if not isinstance(self._payload, Bags):
            engine, reply = self.engine, self.reply
            with phase("await_ids"):
                parts = self._payload()
            self._payload = route.assemble(
                engine.layout, self.counts, reply.starts, reply.size, engine.shard_of_slot, parts
            )
        return self._payload

    def arrive(self) -> object:
        return vars(self.batch), vars(self.request), self.bags

    def warm(self) -> None:
        self.engine.owner.warm(self.bags)

    def forward(self, parameters: Sequence[Tensor], training: bool) -> Tensor:
        engine, reply, merge, gathered = self.engine, self.reply, self.merge, self.request.gathered
        output, _ = engine.owner.lookup(self.bags)
        engine.owner.stats["ids_looked_up"] += len(self.bags.ids)
        with phase("return"):
            if engine.layout.reduces:
                partial = engine.send(
                    "output_bytes_sent", output[reply.split :], reply.to_relays, reply.from_owners
                )
                reply.relayed.apply(partial, output)
            returned = engine.send(
                "output_bytes_sent", output[: reply.split], reply.to_requesters, merge.from_owners
            )
        with phase("merge"):
            if gathered is None:
                flat = floats(self.batch.bags.size, returned.device)
            else:
                rows = floats(merge.rows_size, returned.device)
                merge.rows.apply(returned, rows)
                flat, _ = gathered.lookup(tables := self._by_table(rows))
                self.rows = tables if self.heard[engine.ranks.rank, _WEIGHTS_LEARN] else []
            merge.sums.apply(returned, flat, self.batch.bags.offsets)
        return flat

    def backward(
        self, grad: Tensor, parameters: Sequence[Tensor], trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        engine, reply, merge, gathered = self.engine, self.reply, self.merge, self.request.gathered
        tables = engine.owner.learners(trainable)
        with phase("spread"):
            returned = floats(merge.size, grad.device)
            merge.sums.adjoint.apply(grad, returned, self.batch.bags.offsets)
            if gathered is not None:
                rows = floats(merge.rows_size, grad.device).zero_()
                gathered.add_gradient(self._by_table(rows), grad)
                merge.rows.adjoint.apply(rows, returned)
        with phase("send_gradients"):
            output = engine.send("gradient_bytes_sent", returned, merge.from_owners, reply.to_requesters)
            if engine.layout.reduces:
                partial = floats(int(reply.from_owners.sum()), grad.device)
                reply.relayed.adjoint.apply(output, partial)
                onward = engine.send("gradient_bytes_sent", partial, reply.from_owners, reply.to_relays)
                output = torch.cat([output, onward])
        if tables:
            engine.owner.record(tables, self.bags, output)
        weight_grad = None
        if weights_learn if engine.ranks.size == 1 else self.heard[:, _WEIGHTS_LEARN].any():
            weight_grad = self._weight_grad(grad, output)
        return weight_grad if weights_learn else None, []

    def _weight_grad(self, grad: Tensor, output_grad: Tensor) -> Tensor:
        engine, request, asked = self.engine, self.request, self.heard[:, _IDS]
        products = engine.owner.weight_grad(self.bags, output_grad)[: int(asked.sum())]
        engine.count("gradient_bytes_sent", 4 * asked)
        products = engine.ranks.all_to_all(products, asked.tolist(), request.ids_per_rank.tolist())
        total = products.new_zeros(len(self.batch.bags.ids))
        if request.gathered is not None and self.rows:
            total = request.gathered.weight_grad(self.rows, grad)
        # Column blocks repeat an id. Each of these adds them in a fixed order on its device only.
        if total.is_cuda:
            return total.index_put_((request.origins,), products, accumulate=True)
        return total.index_add_(0, request.origins, products)

    def _by_table(self, rows: Tensor) -> list[Tensor]:
        return matrices(rows, self.request.rows_per_table, self.engine.spec.widths)
