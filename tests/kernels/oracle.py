"""What the kernels must compute, an id at a time, in float64 and Python integers. Uses none of their code."""

from collections import defaultdict

import numpy as np

from distembed_kernels.update import rules


def visit(case):
    """(table, row, position, the bag's slice of the buffer, pooling factor) by good id, and the faults."""
    ids, offsets = case.ids.tolist(), case.offsets.tolist()
    found, faults = [], 0
    for table, first, count, start, stride, mean in case.segments.tolist():
        rows, width = case.tables[table].shape
        for i in range(count):
            low, high = offsets[first + i], offsets[first + i + 1]
            if not 0 <= low <= high <= len(ids):
                faults += 1
                continue
            for position in range(low, high):
                if 0 <= ids[position] < rows:
                    where = slice(start + i * stride, start + i * stride + width)
                    found.append((table, ids[position], position, where, 1 / (high - low) if mean else 1))
                else:
                    faults += 1
    return found, faults


def _doubles(tensors):
    return [tensor.double().numpy() for tensor in tensors]


def _weights(case):
    return np.ones(len(case.ids)) if case.weights is None else case.weights.double().numpy()


def lookup(case):
    """The buffer, NaN where no segment covers it, and the faults."""
    out, tables, weights = np.full(len(case.grad), np.nan), _doubles(case.tables), _weights(case)
    for table, _, count, start, stride, _ in case.segments.tolist():
        for i in range(count):
            out[start + i * stride :][: tables[table].shape[1]] = 0
    found, faults = visit(case)
    for table, row, position, where, factor in found:
        out[where] += tables[table][row] * weights[position] * factor
    return out, faults


def weight_grad(case):
    out, (grad, *tables) = np.zeros(len(case.ids)), _doubles([case.grad, *case.tables])
    for table, row, position, where, factor in visit(case)[0]:
        out[position] = tables[table][row] @ grad[where] * factor
    return out


def row_gradients(case):
    """By (table, row)."""
    grad, weights, summed = case.grad.double().numpy(), _weights(case), defaultdict(float)
    for table, row, position, where, factor in visit(case)[0]:
        summed[table, row] += grad[where] * weights[position] * factor
    return summed


def update(case, rule, hypers, state):
    """The new tables, unrounded, with their firsts and seconds; and the (table, row) pairs named."""
    summed = row_gradients(case)
    tables, firsts, seconds = _doubles(case.tables), _doubles(state[0]), _doubles(state[1])
    for (t, row), g in summed.items():
        m, v = firsts[t][row] if firsts else None, seconds[t][row] if seconds else None
        tables[t][row], m, v = _step(rule, hypers[t], tables[t][row], g, m, v)
        for kept, value in (firsts, m), (seconds, v):
            if kept:
                kept[t][row] = value
    return (tables, firsts, seconds), set(summed)


def _step(rule, h, w, g, m, v):
    norm = np.linalg.norm
    if rule == rules.ACCUMULATE:  # `w` is a sum of gradients, which has no weight decay
        return w + g, m, 1
    g = h.grad_scale * g + h.weight_decay * w
    if rule == rules.LARS:
        trust = h.eta * norm(w) / (norm(g) + h.decoupled_decay * norm(w)) if norm(w) and norm(g) else 1
        m = h.beta1 * m + h.lr * trust * (g + h.decoupled_decay * w)
        return w - m, m, v
    if rule == rules.FTRL:  # McMahan et al.'s Algorithm 1, whose z is m / lr
        n = h.beta2 * v + h.grad_weight2 * g**2
        z = m / h.lr + g - (np.sqrt(n) - np.sqrt(v)) / h.lr * w
        w = np.where(abs(z) <= h.l1, 0, -(z - np.sign(z) * h.l1) / ((h.eps + np.sqrt(n)) / h.lr + h.l2))
        return w, z * h.lr, n
    if rule == rules.RMSPROP_MOMENTUM:
        v = h.beta2 * v + h.grad_weight2 * g**2
        m = h.beta1 * m + g / (np.sqrt(v) + h.eps)
        return w - h.lr * m, m, v
    u = g
    if m is not None:
        m = h.beta1 * m + h.grad_weight1 * g
        u = g + h.beta1 * m if h.nesterov else h.bias_correction1 * m
    if v is not None:
        v = h.beta2 * v + h.grad_weight2 * (g**2 if np.ndim(v) else np.mean(g**2))
        u = u / (np.sqrt(h.bias_correction2 * v + h.initial_accumulator_value) + h.eps)
    u = u + h.decoupled_decay * w
    if rule in (rules.LAMB, rules.ROWWISE_LAMB) and norm(w) and norm(u):
        u = u * norm(w) / norm(u)
    return w - h.lr * u, m, v


def bits(key, row, column):
    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    z = (key + row * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    z ^= z >> 31
    return mix(mix((z + column * 0x9E3779B9) % 2**32) ^ z >> 32)
