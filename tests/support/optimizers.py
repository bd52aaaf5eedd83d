"""The table optimizers by the names that the oracle knows them by."""

from functools import partial

import distembed as de


def damped(weight, grad, moments, step, settings):
    """A rule that uses each of its arguments, with any number of moments."""
    direction = grad + settings["weight_decay"] * weight
    if moments:
        direction = moments[0].lerp_(direction, 0.25) / (1 - 0.75**step)
    if len(moments) == 2:
        moments[1] += grad.abs()
        direction /= 1 + moments[1]
    weight -= settings["lr"] / step**0.5 * direction


def table_optimizer(name):
    """What `de.plan` takes, and what builds the optimizer."""
    if name == "Custom":
        return partial(de.optim.Custom, rule=damped, moments=2, weight_decay=0)
    return getattr(de.optim, name)
