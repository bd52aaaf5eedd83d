"""The optimizers: each computes the hyper-parameters of the one update kernel from its settings.

Those that torch also has take torch's arguments and defaults.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distembed.optim.optimizer import TableOptimizer, Tables
from distembed_kernels.update import rules
from distembed_kernels.update.rules import Hyper

Group = Mapping[str, Any]


def _common(group: Group) -> Hyper:
    decay = "decoupled_decay" if group.get("decoupled_weight_decay") else "weight_decay"
    sign = -1.0 if group.get("maximize") else 1.0
    return Hyper(group["lr"], sign, eps=group.get("eps", 0.0), **{decay: group["weight_decay"]})


class SGD(TableOptimizer):
    """`torch.optim.SGD` on the rows a step touches."""

    rule = rules.SGD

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
        super().__init__(
            model, defaults | {"nesterov": nesterov, "maximize": maximize}, tables, in_backward, others
        )

    def current_rule(self) -> int:
        # A scheduler may switch momentum on later; once it has, the state stays.
        used = self._rule == rules.MOMENTUM or any(group["momentum"] for group in self.param_groups)
        return rules.MOMENTUM if used else rules.SGD

    def hyper(self, group: Group) -> Hyper:
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum and no dampening")
        weight, nesterov = 1 - group["dampening"] if group["momentum"] else 1.0, float(group["nesterov"])
        return _common(group)._replace(beta1=group["momentum"], grad_weight1=weight, nesterov=nesterov)


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad` on the rows a step touches."""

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
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "eps": eps,
            "maximize": maximize,
        }
        defaults["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        start = group["initial_accumulator_value"]
        return _common(group)._replace(lr_decay=group["lr_decay"], initial_accumulator_value=start)


class RowWiseAdagrad(TableOptimizer):
    """Adagrad with one accumulator per row, fed by the mean of the row's squared gradient."""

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
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        return _common(group)


class Adam(TableOptimizer):
    """`torch.optim.Adam` on the rows a step touches; the moments of other rows do not decay."""

    rule = rules.ADAM
    _lr, _weight_decay, _decoupled = 1e-3, 0.0, False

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
        """Where a setting is `None`, the class's default holds."""
        defaults = {
            "lr": self._lr if lr is None else lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": self._weight_decay if weight_decay is None else weight_decay,
            "decoupled_weight_decay": self._decoupled
            if decoupled_weight_decay is None
            else decoupled_weight_decay,
            "maximize": maximize,
        }
        super().__init__(model, defaults, tables, in_backward, others)

    def hyper(self, group: Group) -> Hyper:
        beta1, beta2 = map(float, group["betas"])
        return _common(group)._replace(
            beta1=beta1, grad_weight1=1 - beta1, beta2=beta2, grad_weight2=1 - beta2
        )


class AdamW(Adam):
    """`torch.optim.AdamW` on the rows a step touches: decoupled weight decay, 0.01 by default."""

    _weight_decay, _decoupled = 1e-2, True


class PartialRowWiseAdam(Adam):
    """Adam with one second moment per row. `lr` defaults to 0.01, and weight decay is decoupled."""

    rule = rules.ROWWISE_ADAM
    _lr, _decoupled = 1e-2, True


class LAMB(Adam):
    """Adam's step, scaled by the row's norm over the step's. `lr` defaults to 0.01, and weight decay is
    decoupled."""

    rule = rules.LAMB
    _lr, _decoupled = 1e-2, True


class PartialRowWiseLAMB(LAMB):
    """LAMB with one second moment per row."""

    rule = rules.ROWWISE_LAMB


class LARS(TableOptimizer):
    """Momentum SGD at a rate scaled per row by `eta * |w| / (|g| + weight_decay * |w|)`."""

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
