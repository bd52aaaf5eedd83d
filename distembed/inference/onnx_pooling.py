"""Sum pooling of quantised rows in ONNX, which has no `EmbeddingBag` op.

Of ONNX's own ops, `ScatterElements` adds one number at a time, and in ONNX Runtime `ScatterND` loses updates
when threads meet at a repeated index. So the bags are padded to one length and summed by one `MatMul`.
That length is a little over the mean, and a `Loop` sums what is left of the longer bags in the same way.
Padding therefore never multiplies the work, however uneven the bags are.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from distembed_kernels.packed import formats

if TYPE_CHECKING:
    from onnxscript import ir

_DOMAIN = "distembed"

# Sums the next `taken` ids of each bag. `rows` and `weights` end with an entry for the padding, whose row is
# zero. In ONNX Runtime, `GatherElements` and `GatherND` are several times as fast as `Gather`.
_SUM_NEXT = """
SumNext{kind} ({operands}, starts, lengths) => (sums, taken) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    last = Constant <value_int = -1> ()
    axis = Constant <value_ints = [1]> ()
    four = Constant <value_int = 4> ()
    spare = Constant <value_int = 256> ()

    ids = ReduceSum <keepdims = 0> (lengths)
    quarter = Div (ids, four)
    slots = Add (ids, quarter)
    budget = Add (slots, spare)
    size = Size (lengths)
    bags = Max (size, one)
    share = Div (budget, bags)
    longest = ReduceMax <keepdims = 0> (lengths)
    enough = Min (share, longest)
    taken = Max (enough, one)

    range = Range (zero, taken, one)
    steps = Unsqueeze (range, axis)
    wanted = Add (steps, starts)
    held = Less (steps, lengths)
    padded = Where (held, wanted, last)
    flat = Constant <value_ints = [-1]> ()
    positions = Reshape (padded, flat)
    picked = GatherElements (rows, positions)
    picked_rows = Unsqueeze (picked, axis)
    stored = GatherND (codes, picked_rows)

    step_count = Shape (range)
    by_step_shape = Concat <axis = 0> (step_count, flat)
    ones_shape = Concat <axis = 0> (axis, step_count)
    ones = ConstantOfShape <value = float[1] {{1}}> (ones_shape)
    bag_count = Shape (lengths)
    items = Shape <start = 1> (codes)
    sums_shape = Concat <axis = 0> (bag_count, items)
    {body}
}}
"""

_POOL = """
Pool{kind} ({operands}, starts, lengths) => (pooled) {{
    axis = Constant <value_ints = [1]> ()
    first_axis = Constant <value_ints = [0]> ()
    first_sums, first_taken = {domain}.SumNext{kind} ({operands}, starts, lengths)

    is_long = Greater (lengths, first_taken)
    found_long = NonZero (is_long)
    long_bags = Squeeze (found_long, first_axis)
    long_starts = GatherElements (starts, long_bags)
    long_lengths = GatherElements (lengths, long_bags)
    long_sums = Gather (first_sums, long_bags)
    longest = ReduceMax <keepdims = 0> (lengths)
    unfinished = Greater (longest, first_taken)
    whole_sums, all_taken = Loop ("", unfinished, long_sums, first_taken) <body = rest (
        int64 turn, bool going, float[?, ?] so_far, int64 done
    ) => (bool more, float[?, ?] total, int64 now_done) {{
        is_longer = Greater (long_lengths, done)
        found = NonZero (is_longer)
        bags = Squeeze (found, first_axis)
        bag_starts = GatherElements (long_starts, bags)
        bag_lengths = GatherElements (long_lengths, bags)
        rest_starts = Add (bag_starts, done)
        rest_lengths = Sub (bag_lengths, done)
        sums, taken = {domain}.SumNext{kind} ({operands}, rest_starts, rest_lengths)
        targets = Unsqueeze (bags, axis)
        total = ScatterND <reduction = "add"> (so_far, targets, sums)
        now_done = Add (done, taken)
        more = Greater (longest, now_done)
    }}>
    long_targets = Unsqueeze (long_bags, axis)
    pooled = ScatterND (first_sums, long_targets, whole_sums)
}}
"""


def pool(
    form: int,
    codes: Tensor,
    decoder: Tensor | None,
    rows: Tensor,
    starts: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
) -> Tensor:
    """Returns each bag's sum as float32, by tracing a custom node that `expand_pool_nodes` later replaces.

    Args:
        form: The number format of `codes`, such as `formats.INT8`.
        codes: `[stored rows, items]`, ending with a row of zeros. An integer format's columns come out in
            planes: first those in the lowest bits of every byte, and so on.
        decoder: An integer format's float16 `[stored rows, 2]` scales, or the value of each fp8 byte.
        rows: `[ids]`, each id's row in `codes`.
        starts: `[bags]`, each bag's offset in `rows`.
        lengths: `[bags]`.
        weights: `[ids]`, the per-sample weights.
    """
    operands = [codes, torch.cat([rows, rows.new_full((1,), codes.shape[0] - 1)])]
    operands += [] if decoder is None else [decoder]
    operands += [] if weights is None else [torch.cat([weights, weights.new_zeros(1)])]
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Pool_{form}_{int(weights is not None)}",
        (*operands, starts, lengths),
        dtype=torch.float32,
        shape=(lengths.shape[0], codes.shape[1] * max(8 // formats.BITS[form], 1)),
        version=1,
    )


def expand_pool_nodes(model: ir.Model, opset: int) -> None:
    """Replaces the custom nodes that `pool` traced with standard ONNX ops, in place."""
    import onnx.parser
    from onnxscript import ir

    header = f'<domain: "{_DOMAIN}", opset_import: ["": {opset}, "{_DOMAIN}": 1]>'
    for name in sorted({node.op_type for node in model.graph.all_nodes() if node.domain == _DOMAIN}):
        form, weighted = map(int, name.split("_")[1:])
        decoded = form >= formats.FP8
        fields = {
            "kind": name.removeprefix("Pool"),
            "domain": _DOMAIN,
            "operands": ", ".join(["codes", "rows", *["decoder"] * decoded, *["weights"] * weighted]),
            "body": "\n".join(_weighted_sum_source(form, bool(weighted))),
        }
        for text in _SUM_NEXT, _POOL:
            function = ir.serde.deserialize_function(
                onnx.parser.parse_function(header + text.format(**fields))
            )
            model.functions[function.identifier()] = function
    ir.passes.common.InlinePass()(model)
    model.opset_imports.pop(_DOMAIN, None)


def _weighted_sum_source(form: int, weighted: bool) -> list[str]:
    """Returns the lines of ONNX text that dequantise and sum gathered rows in the number format `form`.

    They end `_SUM_NEXT`, and turn `stored` `[taken × bags, items]` into `sums` `[bags, columns]`.
    """
    steps = ["id_weights = GatherElements (weights, positions)"] if weighted else []
    if form not in formats.FLOATS:
        return steps + _integer_sum_source(formats.BITS[form], weighted)
    if form == formats.FP8:
        steps += [
            "stored_shape = Shape (stored)",
            "all_stored = Reshape (stored, flat)",
            "bytes = Cast <to = 6> (all_stored)",
            "all_values = GatherElements (decoder, bytes)",
            "values = Reshape <allowzero = 1> (all_values, stored_shape)",
        ]
    else:
        steps += ["values = Cast <to = 1> (stored)"]
    if weighted:
        steps += ["weight_column = Unsqueeze (id_weights, axis)", "products = Mul (values, weight_column)"]
    return steps + _sum_by_bag("products" if weighted else "values", "sums")


def _integer_sum_source(bits: int, weighted: bool) -> list[str]:
    """Like `_weighted_sum_source`, for integer codes. The rows' biases are summed apart."""
    steps = [
        "pairs = Reshape (decoder, flat)",
        "scale_at = Add (picked, picked)",
        "bias_at = Add (scale_at, one)",
    ]
    for name in "scale", "bias":
        steps += [
            f"{name}_half = GatherElements (pairs, {name}_at)",
            f"{name}_float = Cast <to = 1> ({name}_half)",
            f"{name} = " + (f"Mul ({name}_float, id_weights)" if weighted else f"Identity ({name}_float)"),
        ]
    steps += [
        "column_shape = Concat <axis = 0> (bag_count, axis)",
        *_sum_by_bag("bias", "bias_sums", "column_shape"),
    ]
    if bits == 8:
        steps += ["values = DequantizeLinear <axis = 0> (stored, scale)", *_sum_by_bag("values", "unbiased")]
    else:
        shifts = range(0, 8, bits)
        for shift in shifts:  # the codes stay where they are in their byte, and the scale makes up for it
            steps += [
                f"mask_{shift} = Constant <value = uint8 {{{(2**bits - 1) << shift}}}> ()",
                f"unit_{shift} = Constant <value_float = {2.0**-shift}> ()",
                f"plane_{shift} = BitwiseAnd (stored, mask_{shift})",
                f"scale_{shift} = Mul (scale, unit_{shift})",
                f"values_{shift} = DequantizeLinear <axis = 0> (plane_{shift}, scale_{shift})",
                *_sum_by_bag(f"values_{shift}", f"sums_{shift}"),
            ]
        steps += [f"unbiased = Concat <axis = 1> ({', '.join(f'sums_{shift}' for shift in shifts)})"]
    return [*steps, "sums = Add (unbiased, bias_sums)"]


def _sum_by_bag(values: str, sums: str, shape: str = "sums_shape") -> list[str]:
    """Returns the ONNX text that sums `values` `[taken × bags, ...]` over each bag into `sums`, of `shape`.

    In ONNX Runtime, one product with a row of ones is faster than `ReduceSum`, or than a product per bag.
    """
    return [
        f"{values}_by_step = Reshape ({values}, by_step_shape)",
        f"{sums}_flat = MatMul (ones, {values}_by_step)",
        f"{sums} = Reshape <allowzero = 1> ({sums}_flat, {shape})",
    ]
