"""The lookup for any plan on any number of ranks: input dist, lookup at the owners, output dist; and back.

Rows and gradients travel while the caller computes. The requester waits for its rows when it first reads
them, and the owner for its gradients in `step()`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed._torch import profiler_range
from distembed.lookup.batch import Batch
from distembed.lookup.input_dist import WEIGHTS_LEARN, Exchange, InputDist
from distembed.lookup.local import Call, Output
from distembed.lookup.spec import Options, Spec
from distembed.table.bags import Bags, matrices
from distembed.table.table import NO_SLOTS, Gradient
from distembed.table.table_set import TableSet, keep_for_step
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.memory import allocate, scratch
from distembed_kernels.registry import undispatched

_sum_blocks = undispatched(sum_blocks)


class ShardedLookup:
    tables: TableSet

    def __init__(self, spec: Spec, tables: TableSet, options: Options, stats: Counter[str]) -> None:
        self.spec, self.tables = spec, tables
        self.exchange = Exchange(spec, tables, options, stats)
        # Reads the header of a prefetched batch once this step is queued, so that the device never idles.
        self.send_prefetched: Callable[[], None] | None = None

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> "ShardedCall":
        self.flush()
        self.exchange.calls += 1
        name = f"call {self.exchange.calls} of {self.exchange.name}"
        return ShardedCall(
            self, InputDist(self.exchange, features, parameters, keep, f"the start of {name}"), name
        )

    def flush(self) -> None:
        send, self.send_prefetched = self.send_prefetched, None
        if send is not None:
            send()


class ShardedCall(Call):
    def __init__(self, lookup: ShardedLookup, input_dist: InputDist, name: str) -> None:
        self.lookup, self.input_dist, self.name = lookup, input_dist, name
        self.one_of_several = False  # prefetched calls, which ranks could take in different orders

    @property
    def batch(self) -> Batch:  # type: ignore[override]
        return self.input_dist.batch

    def send_ids(self) -> None:
        self.input_dist.send_ids()

    def fill_caches(self) -> None:
        if self.input_dist.error is None:
            self.lookup.tables.fill_caches(self.input_dist.wait_for_ids())

    def tensors(self) -> object:
        return self.input_dist.tensors()

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        ranks, call = self.lookup.tables.ranks, f"the forward of {self.name}"
        self.input_dist.send_ids()
        if self.one_of_several:
            ranks.compare_calls(call, wait=not differentiable)
        if self.input_dist.error is not None:
            raise self.input_dist.error
        ranks.order.forwards += differentiable
        output = _ShardedOutput(self)
        output.look_up(call)
        return output

    def without_rows(self, parameters: Sequence[Tensor]) -> Output:
        self.input_dist.send_ids()
        if self.input_dist.error is not None:
            raise self.input_dist.error
        return _ShardedOutput(self)


class _ShardedOutput:
    def __init__(self, call: ShardedCall) -> None:
        self.lookup, self.input_dist, self.batch = call.lookup, call.input_dist, call.batch
        self._exchange, self._tables, self._layout = (
            call.lookup.exchange,
            call.lookup.tables,
            call.input_dist.layout,
        )
        self._backward, self.in_flight = f"the backward of {call.name}", self._tables.ranks.size > 1
        self._gathered_rows: list[Tensor] = []  # kept for the weights' gradient
        self._slots = NO_SLOTS
        self._steps = self._tables.steps() if self.batch.spec.weighted else 0

    def look_up(self, forward: str) -> None:
        """Looks up what the ranks asked for, and starts to send that back."""
        layout, stats, bags = self._layout, self._exchange.stats, self.input_dist.wait_for_ids()
        output, _, self._slots = self._tables.lookup(bags, stats, reuse_memory=True)
        stats["ids_looked_up"] += len(bags.ids)
        with profiler_range("return"):
            if self._exchange.routes.reduces:
                onward = output[layout.returned :]
                partial = self._send(onward, layout.to_relays, layout.to_this_relay, "output", forward)()
                _apply(layout.relay_sums.forward, partial, output)
            self._returned: Callable[[], Tensor] | None = self._send(
                output[: layout.returned], layout.to_requesters, layout.from_owners, "output", forward
            )

    def take(self) -> Tensor:
        layout, gathered = self._layout, self._gathered_bags()
        assert self._returned is not None
        returned, self._returned = self._returned(), None
        with profiler_range("merge"):
            if gathered is None:
                flat = allocate(self.batch.bags.size, torch.float32, returned.device)
            else:
                rows = scratch(layout.rows_size, torch.float32, returned.device)
                _apply(layout.rows.forward, returned, rows)
                tables = self._by_table(rows)
                flat, _ = gathered.lookup(tables)
                self._gathered_rows = tables if gathered.weights is not None else []
            _apply(layout.sums.forward, returned, flat, self.batch.bags.offsets)
        return flat

    def backward(
        self, grad: Tensor, trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        tables, input_dist, ranks = self._tables, self.input_dist, self._tables.ranks
        if ranks.order.forwards != 1:  # the ranks' losses could depend on different calls
            ranks.compare_calls(self._backward, wait=False)
        learners = tables.trainable(trainable)
        any_weights_learn = weights_learn if ranks.size == 1 else input_dist.header_flags & WEIGHTS_LEARN
        if any_weights_learn:
            tables.check_unchanged(self._steps)
        with profiler_range("spread"):
            spread = self._spread(grad)
        with profiler_range("send_gradients"):
            output_grad = self._send_gradients(spread)
        gradient = Gradient(
            learners,
            tables.shards,
            input_dist.wait_for_ids(),
            output_grad,
            self._slots,
            input_dist.replica_ids,
            looked_up_in=tables,
        )
        weight_grad = self._weight_grad(grad, gradient) if any_weights_learn else None
        keep_for_step(gradient)
        self.lookup.flush()
        return weight_grad if weights_learn else None, []

    def _spread(self, grad: Tensor) -> Tensor:
        """The adjoint of `take`."""
        layout, gathered = self._layout, self._gathered_bags()
        spread = scratch(int(layout.from_owners.sum()), torch.float32, grad.device)
        _apply(layout.sums.adjoint, grad, spread, self.batch.bags.offsets)
        if gathered is not None:
            rows = scratch(layout.rows_size, torch.float32, grad.device).zero_()
            gathered.add_gradient(self._by_table(rows), grad, self.input_dist.routed.runs)
            _apply(layout.rows.adjoint, rows, spread)
        return spread

    def _send_gradients(self, spread: Tensor) -> Callable[[], Tensor]:
        layout, call = self._layout, self._backward
        from_requesters = self._send(spread, layout.from_owners, layout.to_requesters, "gradient", call)
        if not self._exchange.routes.reduces:
            return from_requesters
        arrived = from_requesters()
        partial = scratch(int(layout.to_this_relay.sum()), torch.float32, spread.device)
        _apply(layout.relay_sums.adjoint, arrived, partial)
        from_relays = self._send(partial, layout.to_this_relay, layout.to_relays, "gradient", call)
        return lambda: torch.cat([arrived, from_relays()])

    def _weight_grad(self, grad: Tensor, gradient: Gradient) -> Tensor:
        input_dist, gathered = self.input_dist, self._gathered_bags()
        products = self._tables.weight_grad(gradient.bags, self._slots, gradient.values())
        self._exchange.count_bytes("gradient_bytes_sent", 4 * input_dist.ids_from)
        products = self._tables.ranks.all_to_all(
            products[: int(input_dist.ids_from.sum())],
            input_dist.ids_from.tolist(),
            input_dist.ids_to.tolist(),
            self._backward,
        )
        if gathered is None:
            total = products.new_zeros(len(self.batch.bags.ids))
        else:
            total = gathered.weight_grad(self._gathered_rows, grad)
        if input_dist.routed.origins is None:
            return total
        # Column blocks repeat an id. Each of these adds them in a fixed order on its device only.
        if total.is_cpu:
            return total.index_add_(0, input_dist.routed.origins, products)
        return total.index_put_((input_dist.routed.origins,), products, accumulate=True)

    def _send(
        self, values: Tensor, send: np.ndarray, receive: np.ndarray, what: str, call: str
    ) -> Callable[[], Tensor]:
        """Starts an all-to-all of floats. The result waits for it."""
        ranks, dtype = self._tables.ranks, self._exchange.options.comm_dtype
        if dtype is not None and ranks.size > 1:
            values = values.to(dtype)
        self._exchange.count_bytes(f"{what}_bytes_sent", send * values.itemsize)
        out = scratch(int(receive.sum()), values.dtype, values.device) if ranks.size > 1 else None
        transfer = ranks.start_all_to_all(values, send.tolist(), receive.tolist(), call, out)
        return lambda: transfer.wait().float()

    def _gathered_bags(self) -> Bags | None:
        """The bags that this rank pools itself, over the distinct rows that it gets back."""
        routed, bags = self.input_dist.routed, self.batch.bags
        if routed.places is None:
            return None
        if self.batch.spec.pooled:
            return bags._replace(ids=routed.places, segments=routed.layout.gathered_segments)
        return bags._replace(ids=routed.places)  # every table of a sequence lookup is gathered

    def _by_table(self, rows: Tensor) -> list[Tensor]:
        return matrices(rows, self._layout.rows_per_table, self.input_dist.routed.layout.gathered_widths)


def _apply(blocks: Tensor, source: Tensor, target: Tensor, offsets: Tensor | None = None) -> None:
    if len(blocks):
        _sum_blocks(source, target, blocks, offsets)
