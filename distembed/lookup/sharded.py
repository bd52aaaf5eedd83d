"""The lookup for any plan on any number of ranks: input dist, lookup at the owners, output dist, and
backward. A *requester* has the batch, and an *owner* a shard. An owner returns either partial sums of bags,
or *gathered* distinct rows that the requester pools itself. An argument `call` names the operation in errors.

Rows and gradients travel while the caller computes. The requester waits for its rows when it first reads
them, and the owner for its gradients in `step()`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distembed._torch import profiler_range
from distembed.lookup.batch import Batch
from distembed.lookup.input_dist import WEIGHTS_LEARN, Exchange, InputDist
from distembed.lookup.local import Call, Lookup, Output
from distembed.lookup.output_gradient import OutputGradient, as_contiguous_list, as_float32
from distembed.lookup.spec import Options, Spec
from distembed.table.table import ShardedTable
from distembed.table.table_set import NO_SLOTS, Gradient, TableSet
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import current_stream, scratch
from distembed_kernels.segments import Bags
from distembed_kernels.sum_by_row import sum_by_row
from distembed_kernels.tables import Matrices, TableShapes
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad


class ShardedLookup(Lookup):
    """The lookup in tables that are cut into shards, or spread over several ranks."""

    tables: TableSet

    def __init__(
        self, spec: Spec, tables: Sequence[ShardedTable], options: Options, stats: Counter[str], number: int
    ) -> None:
        """`number` is the same on every rank, and unique among the process group's collections."""
        super().__init__(spec, [table.number for table in tables])
        self.exchange = Exchange(spec, tables, options, stats, number)
        self.tables = self.exchange.tables
        # Sends a prefetched batch's ids. That waits for its headers, so it runs once this step is queued.
        self.send_prefetched: Callable[[], None] | None = None
        # Callbacks of `pipeline` that send later batches' headers, which must not delay this output dist.
        self.after_output_dist: list[Callable[[], None]] = []

    def start(self, features: Any, parameters: Sequence[Tensor], copy_inputs: bool) -> "ShardedCall":
        self.send_prefetched_ids()
        return ShardedCall(self, InputDist(self.exchange, features, copy_inputs))

    def send_prefetched_ids(self) -> None:
        """Starts the all-to-all of ids that `prefetch` has put off, if there is one."""
        send, self.send_prefetched = self.send_prefetched, None
        if send is not None:
            send()


class ShardedCall(Call):
    """One batch of a `ShardedLookup`, from its input dist to its forward."""

    def __init__(self, lookup: ShardedLookup, input_dist: InputDist) -> None:
        self.lookup, self.input_dist = lookup, input_dist
        self.check_call_order = False  # if several are prefetched, ranks could take them in different orders

    @property
    def batch(self) -> Batch:  # type: ignore[override]
        return self.input_dist.batch

    def send_headers(self) -> None:
        self.input_dist.send_headers()

    def send_ids(self) -> None:
        self.input_dist.send_ids()

    def sort_ahead(self) -> None:
        if self.input_dist.error is None and self.batch.bags.backend == "triton":
            self.input_dist.runs = self.lookup.tables.sort_ahead(
                self.input_dist.wait_for_ids(), self.lookup.mask
            )

    def fill_caches(self) -> None:
        if self.input_dist.error is None:
            self.lookup.tables.fill_caches(self.input_dist.wait_for_ids(), self.input_dist.received.spans)

    def tensors(self) -> object:
        return self.input_dist.tensors()

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        """Finishes the input dist, looks up this rank's shards, and starts the output dist."""
        self.input_dist.send_ids()
        ranks, call = self.lookup.tables.ranks, f"the forward of {self.input_dist.name}"
        if self.check_call_order:
            ranks.compare_calls(call, wait=not differentiable)
        if self.input_dist.error is not None:
            raise self.input_dist.error
        ranks.order.forwards += differentiable
        output = _ShardedOutput(self)
        output.look_up(call)
        while self.lookup.after_output_dist:
            self.lookup.after_output_dist.pop(0)()
        return output

    def output_for_backward(self, parameters: Sequence[Tensor]) -> Output:
        self.input_dist.send_ids()
        if self.input_dist.error is not None:
            raise self.input_dist.error
        output = _ShardedOutput(self)
        if self.input_dist.header_flags & WEIGHTS_LEARN and self.lookup.tables.ranks.size > 1:
            output.look_up(f"the forward of {self.input_dist.name}")  # for the rows that were gathered
            output.take()
        return output


class _ShardedOutput:
    """The output dist of one forward, and the backward that sends its gradients to the owners."""

    _slots = NO_SLOTS
    _returned: Callable[[], Tensor] | None = None
    _gathered_rows: Matrices | None = None  # kept for the weights' gradient

    def __init__(self, call: ShardedCall) -> None:
        self.lookup, self.input_dist, self.batch = call.lookup, call.input_dist, call.input_dist.batch
        self._exchange, self._tables = call.lookup.exchange, call.lookup.tables
        self._layout, self._name = call.input_dist.layout, call.input_dist.name
        self._version, self._backend = self._tables.version, self.batch.bags.backend
        self.stream, self.in_flight = current_stream(self._tables.device), self._exchange.group.size > 1

    def look_up(self, call: str) -> None:
        """Looks up the received ids in this rank's shards, and starts sending the results back."""
        layout, stats, bags = self._layout, self._exchange.stats, self.input_dist.wait_for_ids()
        output, spans = (
            scratch(layout.size, torch.float32, self._tables.device),
            self.input_dist.received.spans,
        )
        faults = None if bags.segments.single_ids else self._scratch_faults()
        self._slots = self._tables.lookup(bags, spans, output, faults, stats, self.lookup.training)
        stats["ids_looked_up"] += bags.ids.numel()
        with profiler_range("return"):
            if self._exchange.routes.reduces:
                onward = output[layout.returned :]
                partial = self._start_all_to_all(
                    onward, layout.to_relays, layout.to_this_relay, "output", call
                )()
                sum_blocks(partial, output, layout.relay_sums.forward, None, self._backend)
                output = output[: layout.returned]
            self._returned = self._start_all_to_all(
                output, layout.to_requesters, layout.from_owners, "output", call
            )

    def _scratch_faults(self) -> Tensor | None:
        """Returns the batch's `faults` tensor as scratch for a lookup kernel, or None if it has been used.

        That saves a launch to zero a new one. Nothing reads it again, since the headers have reported it.
        """
        return None if self.batch.faults_taken else self.batch.take_faults()

    def take(self) -> Tensor:
        """Waits for the output dist, pools any gathered rows, and adds the partial sums into place."""
        layout, gathered = self._layout, self._gathered_bags()
        assert self._returned is not None
        returned, self._returned = self._returned(), None
        with profiler_range("merge"):
            has_partial_sums = bool(layout.sums.forward.target_size)
            out = self.batch.new_output(force_float32=has_partial_sums)
            if gathered is not None:
                rows = scratch(layout.rows_size, torch.float32, returned.device)
                sum_blocks(returned, rows, layout.rows.forward, None, self._backend)
                tables = self._by_table(rows)
                lookup(tables, gathered, out, self._scratch_faults())
                self._gathered_rows = tables if gathered.weights is not None else None
            if has_partial_sums:
                sum_blocks(returned, out, layout.sums.forward, self.batch.bags.offsets, self._backend)
        return out

    def backward(
        self, grad: OutputGradient, trainable_mask: int, weights_need_grad: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Starts sending `grad` to the owners, which queue it for their next `step()`; see `Output`."""
        tables, input_dist, ranks = self._tables, self.input_dist, self._tables.ranks
        call = f"the backward of {self._name}"
        if ranks.order.forwards != 1:  # the ranks' losses could depend on different calls
            ranks.compare_calls(call, wait=False)
        tables.check_trainable(trainable_mask)
        any_weight_grad = weights_need_grad if ranks.size == 1 else input_dist.header_flags & WEIGHTS_LEARN
        if any_weight_grad:
            tables.check_unchanged(self._version)
        with profiler_range("spread"):
            if self.batch.spec.pooled:
                owner_grad = self._grad_per_owner(grad := as_float32(grad))
            else:
                owner_grad = self._sequence_grad_per_owner(as_contiguous_list(grad))
        with profiler_range("send_gradients"):
            output_grad = self._send_gradients(owner_grad, call)
        gradient = Gradient(
            self.lookup.mask,
            input_dist.wait_for_ids(),
            output_grad,
            current_stream(tables.device),
            self._slots,
            input_dist.received.spans,
            input_dist.runs,
            replica_ids=input_dist.replica_ids,
        )
        products = self._weight_grad(as_float32(grad), gradient, call) if any_weight_grad else None
        if trainable_mask:
            tables.add_gradient(gradient, trainable_mask)
        self.lookup.send_prefetched_ids()
        return products if weights_need_grad else None, []

    def _grad_per_owner(self, grad: Tensor) -> Tensor:
        """The backward of `take`: turns the output's gradient into a flat send buffer, ordered by owner."""
        layout, gathered, distinct = self._layout, self._gathered_bags(), self.input_dist.distinct
        owner_grad = scratch(sum(layout.from_owners), torch.float32, grad.device)
        sum_blocks(grad, owner_grad, layout.sums.adjoint, self.batch.bags.offsets, self._backend)
        if gathered is not None and distinct is not None:
            rows = scratch(layout.rows_size, torch.float32, grad.device).zero_()
            update(self._by_table(rows), gathered, grad, rules.ACCUMULATE, runs=distinct.runs)
            sum_blocks(rows, owner_grad, layout.rows.adjoint, None, self._backend)
        return owner_grad

    def _sequence_grad_per_owner(self, grads: list[Tensor]) -> Tensor:
        """Does `_grad_per_owner` for a sequence lookup: sums the features' `grads` by distinct id.

        It cannot reuse the input dist's sort, which ran before the output was laid out.
        """
        layout, gathered, device = self._layout, self._gathered_bags(), self._tables.device
        assert gathered is not None
        shapes = TableShapes(layout.rows_per_table, self.input_dist.input_layout.gathered_widths)
        rows = scratch(layout.rows_size, torch.float32, device)
        sum_by_row(shapes, gathered, grads, rows)
        owner_grad = scratch(sum(layout.from_owners), torch.float32, device)
        sum_blocks(rows, owner_grad, layout.rows.adjoint, None, self._backend)
        return owner_grad

    def _send_gradients(self, owner_grad: Tensor, call: str) -> Callable[[], Tensor]:
        """Starts sending `owner_grad` to the owners. Returns a function that awaits this rank's share."""
        layout = self._layout
        from_requesters = self._start_all_to_all(
            owner_grad, layout.from_owners, layout.to_requesters, "gradient", call
        )
        if not self._exchange.routes.reduces:
            return from_requesters
        arrived = from_requesters()
        partial = scratch(sum(layout.to_this_relay), torch.float32, owner_grad.device)
        sum_blocks(arrived, partial, layout.relay_sums.adjoint, None, self._backend)
        from_relays = self._start_all_to_all(
            partial, layout.to_this_relay, layout.to_relays, "gradient", call
        )
        return lambda: torch.cat([arrived, from_relays()])

    def _weight_grad(self, grad: Tensor, owned_gradient: Gradient, call: str) -> Tensor:
        """Returns the gradient `[ids]` of this rank's per-sample weights. A collective.

        Each owner computes it for the bags in its `owned_gradient`, and sends it back. For gathered rows it
        is computed here, from the output's `grad`.
        """
        input_dist, gathered, tables = self.input_dist, self._gathered_bags(), self._tables
        owned = owned_gradient.bags, owned_gradient.spans, self._slots, owned_gradient.values()
        products = tables.weight_grad(*owned, self.lookup.training)[: sum(input_dist.ids_from)]
        self._exchange.count_bytes_sent("gradient_bytes_sent", input_dist.ids_from, 4)
        products = self._exchange.group.all_to_all(products, input_dist.ids_from, input_dist.ids_to, call)
        if gathered is None or self._gathered_rows is None:
            total = products.new_zeros(len(self.batch.bags.ids))
        else:
            total = weight_grad(self._gathered_rows, gathered, grad)
        if input_dist.origins is None:
            return total
        # Column blocks repeat an id. Each of these adds them in a fixed order on its device only.
        if total.is_cpu:
            return total.index_add_(0, input_dist.origins, products)
        return total.index_put_((input_dist.origins,), products, accumulate=True)

    def _start_all_to_all(
        self, values: Tensor, send_splits: list[int], receive_splits: list[int], kind: str, call: str
    ) -> Callable[[], Tensor]:
        """Starts an all-to-all in `comm_dtype`. Returns a function that waits for the float32 result.

        `kind` is "output" or "gradient", and selects the dtype and the counter in `stats`.
        """
        ranks, dtype = self._exchange.group, self._exchange.options.comm_dtype[kind == "gradient"]
        if is_cast := dtype != torch.float32 and ranks.size > 1:
            values = values.to(dtype)
        self._exchange.count_bytes_sent(f"{kind}_bytes_sent", send_splits, values.itemsize)
        out = scratch(sum(receive_splits), values.dtype, values.device) if ranks.size > 1 else None
        transfer = ranks.start_all_to_all(values, send_splits, receive_splits, call, out)
        return (lambda: transfer.wait().float()) if is_cast else transfer.wait

    def _gathered_bags(self) -> Bags | None:
        """Returns the batch's bags with ids that index the gathered rows, or None if no table is gathered."""
        distinct, bags = self.input_dist.distinct, self.batch.bags
        if distinct is None:
            return None
        if self.batch.spec.pooled:
            return bags._replace(
                ids=distinct.inverse, segments=self.input_dist.input_layout.gathered_segments
            )
        return bags._replace(ids=distinct.inverse)  # every table of a sequence lookup is gathered

    def _by_table(self, rows: Tensor) -> Matrices:
        """Views the flat gathered rows as a `[distinct ids, width]` matrix for each table."""
        return Matrices(rows, self._layout.rows_per_table, self.input_dist.input_layout.gathered_widths)
