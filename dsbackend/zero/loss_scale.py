"""The factor that keeps fp16 gradients from underflowing, on DeepSpeed's schedule."""

from typing import Any

from dsbackend.config.precision import Fp16
from dsbackend.errors import UsageError

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler:
    """A dynamic scale halves once overflows have used up the hysteresis, and doubles after enough steps without one."""

    def __init__(self, settings: Fp16 | None = None, fails_at_minimum: bool = False) -> None:
        """Without settings the scale is always 1."""
        self._settings = settings or Fp16(loss_scale=1.0)
        self._fails_at_minimum = fails_at_minimum
        self.is_enabled = settings is not None
        self.dynamic = self._settings.loss_scale == 0
        self.cur_scale = float(self._settings.loss_scale or 2.0**self._settings.initial_scale_power)
        self.cur_iter = 0
        self.last_overflow_iter = -1
        self.cur_hysteresis = self._settings.hysteresis

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    @property
    def can_fall(self) -> bool:
        return self.dynamic and self.cur_scale > self._settings.min_loss_scale

    def update_scale(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        settings = self._settings
        if overflow:
            self._back_off()
        else:
            clean_steps = self.cur_iter - self.last_overflow_iter - 1
            doubles = (
                clean_steps > 0 and settings.loss_scale_window > 0 and not clean_steps % settings.loss_scale_window
            )
            if doubles:
                self.cur_scale *= 2
            if doubles or settings.consecutive_hysteresis:
                self.cur_hysteresis = settings.hysteresis
        self.cur_iter += 1

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fixed scale stays as the config gives it."""
        if self.dynamic:
            vars(self).update({name: state[name] for name in _STATE if name in state})

    def _back_off(self) -> None:
        self.last_overflow_iter = self.cur_iter
        if self.cur_hysteresis > 1:
            self.cur_hysteresis -= 1
            return
        if self.cur_scale <= self._settings.min_loss_scale and self._fails_at_minimum:
            raise UsageError(
                f"Current loss scale already at minimum ({self.cur_scale:g}, fp16.min_loss_scale), and the gradients "
                "still overflow. The loss has diverged, or the model needs bf16 or fp32."
            )
        self.cur_scale = max(self.cur_scale / 2, self._settings.min_loss_scale)
