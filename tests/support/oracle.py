"""A dense float64 model of the collections and optimizers, written from their formulas with plain loops."""

import torch


class Oracle:
    def __init__(self, weights):
        self.weights = {
            name: weight.detach().double().clone().requires_grad_() for name, weight in weights.items()
        }
        self.touched = {name: set() for name in weights}
        self.state = {name: {} for name in weights}
        self.steps = 0

    def rows(self, table, ids):
        self.touched[table].update(ids)
        return self.weights[table][torch.tensor(ids, dtype=torch.int64)]

    def pooled(self, table, bags, weights=None, mean=False):
        """`bags` is a list of lists of ids, and `weights` a list of vectors."""
        lines = [self.weights[table][:0]]
        for b, bag in enumerate(bags):
            rows = self.rows(table, bag)
            total = (rows if weights is None else rows * weights[b][:, None]).sum(0, keepdim=True)
            lines.append(total / max(len(bag), 1) if mean else total)
        return torch.cat(lines)

    def norm(self):
        return sum(w.grad.square().sum() for w in self.weights.values() if w.grad is not None) ** 0.5

    @torch.no_grad()
    def step(self, optimizer, factor=1.0, frozen=(), **settings):
        self.steps += 1
        for name, weight in self.weights.items():
            for row in self.touched[name] if name not in frozen else ():
                state = self.state[name].setdefault(row, {"m": 0.0, "v": 0.0})
                weight[row] -= STEPS[optimizer](
                    weight[row], weight.grad[row] * factor, state, self.steps, **settings
                )
            weight.grad, self.touched[name] = None, set()


def _sgd(w, g, state, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    if momentum:
        state["m"] = g if t == 1 else momentum * state["m"] + (1 - dampening) * g
        g = g + momentum * state["m"] if nesterov else state["m"]
    return lr * g


def _adagrad(w, g, state, t, lr, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10):
    g = g + weight_decay * w
    state["v"] = state["v"] + g * g
    return lr / (1 + (t - 1) * lr_decay) * g / ((state["v"] + initial_accumulator_value).sqrt() + eps)


def _row_wise_adagrad(w, g, state, t, lr, eps=1e-8, weight_decay=0, decoupled_weight_decay=False):
    state["v"] = state["v"] + (g if decoupled_weight_decay else g + weight_decay * w).square().mean()
    rate = lr / (state["v"].sqrt() + eps)
    return rate * g + (lr if decoupled_weight_decay else rate) * weight_decay * w


def _adam(decoupled, by_row=False, lamb=False, default_decay=0):
    def step(w, g, state, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=default_decay):
        g = g if decoupled else g + weight_decay * w
        state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
        state["v"] = betas[1] * state["v"] + (1 - betas[1]) * ((g * g).mean() if by_row else g * g)
        u = state["m"] / (1 - betas[0] ** t) / ((state["v"] / (1 - betas[1] ** t)).sqrt() + eps)
        u = u + weight_decay * w if decoupled else u
        return lr * u * (w.norm() / u.norm() if lamb and w.any() and u.any() else 1)

    return step


def _lars(w, g, state, t, lr, momentum=0.9, eta=0.001, weight_decay=0):
    trust = eta * w.norm() / (g.norm() + weight_decay * w.norm()) if w.any() and g.any() else 1
    state["m"] = momentum * state["m"] + lr * trust * (g + weight_decay * w)
    return state["m"]


def _rmsprop(w, g, state, t, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0):
    g = g + weight_decay * w
    state["v"] = alpha * state["v"] + (1 - alpha) * g * g
    state["m"] = momentum * state["m"] + g / (state["v"].sqrt() + eps)
    return lr * state["m"]


def _ftrl(w, g, state, t, lr, l1=0, l2=0, beta=0, weight_decay=0):
    """Algorithm 1 of McMahan et al. (2013)."""
    g = g + weight_decay * w
    sigma = ((state["v"] + g * g).sqrt() - state["v"] ** 0.5) / lr
    z, n = state["m"], state["v"] = state["m"] + g - sigma * w, state["v"] + g * g
    return w - torch.where(z.abs() <= l1, 0, -(z - z.sign() * l1) / ((beta + n.sqrt()) / lr + l2))


def _damped(w, g, state, t, lr, moments=2, weight_decay=0):
    """The rule that `optimizers.py` gives to `Custom`."""
    state["m"] = 0.75 * state["m"] + 0.25 * (g + weight_decay * w)
    state["v"] = state["v"] + g.abs()
    mean = state["m"] / (1 - 0.75**t)
    return lr / t**0.5 * (g + weight_decay * w, mean, mean / (1 + state["v"]))[moments]


STEPS = {
    "SGD": _sgd,
    "Adagrad": _adagrad,
    "RowWiseAdagrad": _row_wise_adagrad,
    "Adam": _adam(decoupled=False),
    "AdamW": _adam(decoupled=True, default_decay=0.01),
    "PartialRowWiseAdam": _adam(decoupled=True, by_row=True),
    "LAMB": _adam(decoupled=True, lamb=True),
    "PartialRowWiseLAMB": _adam(decoupled=True, by_row=True, lamb=True),
    "LARS": _lars,
    "RMSprop": _rmsprop,
    "FTRL": _ftrl,
    "Custom": _damped,
}
OPTIMIZERS = list(STEPS)
