"""The fused optimizers. Each turns its settings into the hyper-parameters of the one update kernel.

Those that torch also has take torch's arguments and defaults.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distembed.optim.optimizer import TableOptimizer, Tables
from distembed_kernels.update import rules
from distembed_kernels.update.rules import Hyper

Group = Mapping[str, Any]  # a parameter group, or just its settings
# The root of the smallest normal float32. FTRL divides by at least this, since a tiny gradient squares to 0.
_MIN_ROOT = 2.0**-63


def _shared_hyper(group: Group) -> Hyper:
    """Returns the hyper-parameters that most optimizers have: `lr`, `eps`, weight decay and `maximize`."""
    decay = "decoupled_decay" if group.get("decoupled_weight_decay") else "weight_decay"
    sign = -1.0 if group.get("maximize") else 1.0
    return Hyper(group["lr"], grad_scale=sign, eps=group.get("eps", 0.0), **{decay: group["weight_decay"]})


class SGD(TableOptimizer):
    """`torch.optim.SGD` on the rows that a step touches. With momentum it keeps a float for each weight.

    Args:
        model: The sharded model.
        lr: The learning rate.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        momentum: The momentum factor. The momentum of a row that is not touched does not decay.
        dampening: The share of a gradient that is left out of the momentum.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to use Nesterov's momentum.
        maximize: Whether to follow the gradient upwards.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.SGD(model, lr=0.1, momentum=0.9)
    """

    rule = rules.SGD
    rule_with_momentum = rules.MOMENTUM

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum and no dampening")
        return _shared_hyper(group)._replace(
            beta1=group["momentum"],
            grad_weight1=1 - group["dampening"] if group["momentum"] else 1.0,
            nesterov=float(group["nesterov"]),
        )


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad` on the rows that a step touches. It keeps a float for each weight.

    Args:
        model: The sharded model.
        lr: The learning rate.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        lr_decay: Step `t` has the rate `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: What the sums of squared gradients start from.
        eps: What is added to the denominator.
        maximize: Whether to follow the gradient upwards.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.Adagrad(model, lr=0.05)
    """

    rule = rules.ADAGRAD

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-2,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"maximize": maximize, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        return _shared_hyper(group)._replace(
            lr_decay=group["lr_decay"], initial_accumulator_value=group["initial_accumulator_value"]
        )


class RowWiseAdagrad(TableOptimizer):
    """Adagrad with one accumulator for each row, which gains the mean of the row's squared gradient.

    Args:
        model: The sharded model.
        lr: The learning rate.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        eps: What is added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        decoupled_weight_decay: Whether to subtract `lr * weight_decay * weight` instead, as AdamW does.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.RowWiseAdagrad(model, lr=0.1, tables={"user": {"lr": 0.2}, "item": {}})
    """

    rule = rules.ROWWISE_ADAGRAD

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-2,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        **others: Any,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        return _shared_hyper(group)


class RMSprop(TableOptimizer):
    """`torch.optim.RMSprop`, without `centered`, on the rows that a step touches.

    It keeps a float for each weight, or two with momentum. Those of a row that is not touched do not decay.

    Args:
        model: The sharded model.
        lr: The learning rate.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        alpha: The decay of the running mean of squared gradients.
        eps: What is added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum: The momentum factor. As in torch, it cannot be switched on after the first step.
        centered: Must be false.
        maximize: Whether to follow the gradient upwards.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.RMSprop(model, lr=0.01, alpha=0.9)
    """

    rule = rules.ADAGRAD  # with a sum of squares that decays
    rule_with_momentum = rules.RMSPROP_MOMENTUM

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-2,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        if centered:
            raise ValueError(f"RMSprop does not implement centered={centered!r}")
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"momentum": momentum, "maximize": maximize}
        super().__init__(model, defaults, tables, in_backward, others)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group["alpha"] > 1:
            raise ValueError(f"alpha is {group['alpha']!r}, expected a number from 0 to 1")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("momentum", self.defaults["momentum"]):
            self._check_momentum_may_start()
        super().add_param_group(param_group)

    def current_rule(self) -> int:
        if (rule := super().current_rule()) != self._rule:
            self._check_momentum_may_start()
        return rule

    def _check_momentum_may_start(self) -> None:
        """Raises `RuntimeError` after a step without momentum, since adding it would reset the state."""
        if self._rule == self.rule and any(group["step"] for group in self.settings()):
            raise RuntimeError(
                "RMSprop has taken steps without momentum, and has no buffer for it; give it a momentum from "
                "the start, which may be tiny"
            )

    def hyper(self, group: Group) -> Hyper:
        alpha = float(group["alpha"])
        return _shared_hyper(group)._replace(beta1=group["momentum"], beta2=alpha, grad_weight2=1 - alpha)


class FTRL(TableOptimizer):
    """FTRL-Proximal (McMahan et al., 2013) on the rows that a step touches. It keeps two floats a weight.

    With `n` the sum of squared gradients, a step computes `z += g - (√(n + g²) - √n) / lr * w` and `n += g²`.
    The weight becomes 0 where `|z| <= l1`, and elsewhere `-(z - sign(z) * l1) / ((beta + √n) / lr + l2)`.
    So a weight is recomputed from `z` and `n`, and one that has had only zero gradients becomes 0.

    The first moment holds `lr * z`. A scheduler therefore changes later steps, and does not rescale what
    has been learned.

    Args:
        model: The sharded model.
        lr: The learning rate, which the paper calls alpha.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        l1: The L1 penalty, which sets weights to exactly zero.
        l2: The L2 penalty. Both penalties weigh against the sum of all gradients so far.
        beta: What is added to `√n`, to make the first steps smaller. It also shrinks the initial values.
        weight_decay: An L2 penalty that is added to each gradient.
        maximize: Whether to follow the gradient upwards.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.FTRL(model, lr=0.05, l1=1e-3)
    """

    rule = rules.FTRL

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-2,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        l1: float = 0,
        l2: float = 0,
        beta: float = 0,
        weight_decay: float = 0,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {"lr": lr, "l1": l1, "l2": l2, "beta": beta, "weight_decay": weight_decay}
        super().__init__(model, defaults | {"maximize": maximize}, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        return _shared_hyper(group)._replace(
            eps=max(float(group["beta"]), _MIN_ROOT), l1=group["l1"], l2=group["l2"]
        )


class Adam(TableOptimizer):
    """`torch.optim.Adam` on the rows that a step touches.

    It keeps two floats for each weight. The moments of a row that is not touched do not decay.

    Args:
        model: The sharded model.
        lr: The learning rate. The default is 0.001.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        betas: The decay of the first moment and of the second.
        eps: What is added to the denominator.
        weight_decay: The L2 penalty, which is added to the gradient. The default is 0.
        decoupled_weight_decay: Whether to subtract `lr * weight_decay * weight` instead. By default, no.
        maximize: Whether to follow the gradient upwards.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.Adam(model, lr=0.01, betas=(0.9, 0.99))
    """

    rule = rules.ADAM
    # The defaults in which the subclasses differ. They hold where an argument is None.
    _default_lr, _default_weight_decay, _default_decoupled = 1e-3, 0.0, False

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool | None = None,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        decoupled = self._default_decoupled if decoupled_weight_decay is None else decoupled_weight_decay
        defaults = {
            "lr": self._default_lr if lr is None else lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": self._default_weight_decay if weight_decay is None else weight_decay,
            "decoupled_weight_decay": decoupled,
            "maximize": maximize,
        }
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        beta1, beta2 = map(float, group["betas"])
        return _shared_hyper(group)._replace(
            beta1=beta1, grad_weight1=1 - beta1, beta2=beta2, grad_weight2=1 - beta2
        )


class AdamW(Adam):
    """`torch.optim.AdamW` on the rows that a step touches.

    It takes the arguments of `Adam`. Weight decay is decoupled, and defaults to 0.01.

    Example:
        >>> optimizer = de.optim.AdamW(model, lr=0.01, weight_decay=0.1)
    """

    _default_weight_decay, _default_decoupled = 1e-2, True


class PartialRowWiseAdam(Adam):
    """Adam with one second moment for each row, which follows the mean of the row's squared gradient.

    It takes the arguments of `Adam`. `lr` defaults to 0.01, and weight decay is decoupled.

    Example:
        >>> optimizer = de.optim.PartialRowWiseAdam(model)
    """

    rule = rules.ROWWISE_ADAM
    _default_lr, _default_decoupled = 1e-2, True


class LAMB(Adam):
    """Adam, with each row's step scaled to `lr` times the norm of the row.

    It takes the arguments of `Adam`. `lr` defaults to 0.01, and weight decay is decoupled.

    Example:
        >>> optimizer = de.optim.LAMB(model, weight_decay=0.01)
    """

    rule = rules.LAMB
    _default_lr, _default_decoupled = 1e-2, True


class PartialRowWiseLAMB(LAMB):
    """LAMB with one second moment for each row. It has the arguments and defaults of `LAMB`.

    Example:
        >>> optimizer = de.optim.PartialRowWiseLAMB(model)
    """

    rule = rules.ROWWISE_LAMB


class LARS(TableOptimizer):
    """SGD with momentum, at a rate that is scaled for each row by `eta * ‖w‖ / (‖g‖ + weight_decay * ‖w‖)`.

    Args:
        model: The sharded model.
        lr: The learning rate.
        tables: The tables to update, and any settings of their own. The default is all.
        in_backward: Whether every backward pass ends with the step.
        momentum: The momentum factor.
        eta: The trust coefficient.
        weight_decay: The L2 penalty.

    Raises:
        ValueError: A setting is out of range, or the model has no such sharded table.

    Example:
        >>> optimizer = de.optim.LARS(model, lr=1.0, eta=0.01)
    """

    rule = rules.LARS

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-2,
        *,
        tables: Tables = None,
        in_backward: bool = False,
        momentum: float = 0.9,
        eta: float = 1e-3,
        weight_decay: float = 0,
        **others: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "eta": eta, "weight_decay": weight_decay}
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        return Hyper(
            group["lr"], decoupled_decay=group["weight_decay"], beta1=group["momentum"], eta=group["eta"]
        )
