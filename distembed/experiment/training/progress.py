"""How far a run has come, and which steps validate, save and stop."""

from dataclasses import dataclass, field

from distembed.experiment.config import Config

_VALIDATIONS_PER_EPOCH = 4  # on a small file the best model often lies inside the second epoch


@dataclass
class Progress:
    """What a checkpoint holds besides the model and optimizers. The step gives the position in the data."""

    rows: dict[str, int]  # by split
    version: int = 1
    step: int = 0
    best_step: int = 0
    best_auc: float | None = None
    best_logloss: float | None = None
    stale: int = 0  # validations since the best one
    loss_sum: float = 0  # since the last logged step
    loss_rows: int = 0
    timed_seconds: float = 0
    timed_rows: int = 0
    log_bytes: int = 0
    saves: list[list[int]] = field(default_factory=list)  # [step, best step then] of each kept checkpoint


class Schedule:
    def __init__(self, config: Config, train_rows: int, batch_size: int) -> None:
        self.epoch_steps = -(-train_rows // batch_size)
        self.planned_steps = self.epoch_steps * config.train.epochs
        self.last_step = min(self.planned_steps, config.train.max_steps or self.planned_steps)
        self.eval_every, self.save_every = config.train.eval_every, config.checkpoint.every

    def next_validation(self, step: int) -> int:
        if self.eval_every is not None:
            return _next_multiple(step, self.eval_every)
        parts = step * _VALIDATIONS_PER_EPOCH // self.epoch_steps + 1
        return -(-parts * self.epoch_steps // _VALIDATIONS_PER_EPOCH)

    def validates(self, step: int) -> bool:
        return self.next_validation(step - 1) == step

    def next_save(self, step: int) -> int:
        periodic = _next_multiple(step, self.save_every) if self.save_every else self.last_step
        return min(periodic, self.next_validation(step), self.last_step)


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
