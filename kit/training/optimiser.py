"""The one optimiser step, which GRPO, the supervised stage and training from logs all take."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kit.core.errors import KitError
from kit.engine.policy import Policy

# Float16's gradient scaler may halve itself this often before a step goes through.
MOST_SKIPPED_IN_A_ROW = 12
WARM_UP_STEPS = 5
# Gives the losses of a step's micro-batches, one by one, each time that it is called.
Losses = Callable[[], Iterable[torch.Tensor]]


class Optimiser:
    """`rate` gives the learning rate of a step, so the schedule has no state, and a run can be made longer."""

    def __init__(self, policy: Policy, optimizer: Any, rate: Callable[[int], float], most_norm: float = 1.0) -> None:
        self.policy, self.optimizer, self.rate, self.most_norm = policy, optimizer, rate, most_norm
        scaled = policy.plan.dtype == "float16" and policy.plan.device == "cuda"
        self.scaler = torch.amp.GradScaler(init_scale=1024, enabled=scaled)
        self.skipped_in_a_row = 0

    @classmethod
    def from_trl(cls, policy: Policy, args: Any, steps: int) -> "Optimiser":
        """The optimiser and the schedule that a GRPOConfig names."""
        from transformers import Trainer, get_scheduler

        kind, options = Trainer.get_optimizer_cls_and_kwargs(args, policy.model)
        optimizer = kind([{"params": list(policy.trainable.values()), "weight_decay": args.weight_decay}], **options)
        warm_up = args.get_warmup_steps(steps)
        schedule = get_scheduler(args.lr_scheduler_type, optimizer, warm_up, steps, args.lr_scheduler_kwargs)
        (share,) = schedule.lr_lambdas
        return cls(policy, optimizer, lambda step: args.learning_rate * share(step), args.max_grad_norm)

    @classmethod
    def adamw(cls, policy: Policy, peak: float, steps: int, betas: tuple[float, float]) -> "Optimiser":
        """A short warm-up, then a straight line down to zero."""
        warm_up = min(WARM_UP_STEPS, 1 + steps // 10)
        optimizer = torch.optim.AdamW(policy.trainable.values(), peak, betas, weight_decay=0, fused=True)
        return cls(policy, optimizer, lambda step: peak * min((step + 1) / warm_up, 1 - step / steps))

    def backward(self, losses: Losses) -> float:
        return backward(self.policy, losses, self.scaler)

    def step(self, step: int) -> dict[str, Any]:
        """Clip the gradient and apply it, unless it is not finite. Returns figures for the log."""
        weights = list(self.policy.trainable.values())
        for weight in weights:
            # Where nothing was worth computing, momentum still moves the weights, as it would in TRL.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(step)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, self.most_norm or float("inf"))
        finite = bool(norm.isfinite())
        if finite:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        return {"grad_norm": norm.item(), "learning_rate": self.rate(step), "skipped": not finite}

    def check_progress(self) -> None:
        if self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise KitError(
                f"The gradient was not finite in {self.skipped_in_a_row} steps in a row, so nothing is being "
                'learned. Start a new run with a lower learning rate, or with dtype="float32".'
            )

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups hold settings alone, and those come from the config.
        groups = self.optimizer.state_dict()["param_groups"]
        if "optimizer" in state:
            self.optimizer.load_state_dict(state["optimizer"] | {"param_groups": groups})
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])


def backward(policy: Policy, losses: Losses, scaler: torch.amp.GradScaler | None = None) -> float:
    """Differentiate each loss, and return their sum. Each time that memory runs out, begin again in smaller packs."""
    policy.sampler.forget(free_memory=not policy.plan.keep_cache)
    while True:
        policy.model.zero_grad()
        try:
            return sum(_differentiated(loss, scaler) for loss in losses())
        except torch.OutOfMemoryError:
            # Only outside this block are the failed pass's tensors let go.
            pass
        policy.shrink_update()


def _differentiated(loss: torch.Tensor, scaler: torch.amp.GradScaler | None) -> float:
    # Scaling also wakes the scaler, which must happen in a step with no gradient too.
    scaled = scaler.scale(loss) if scaler else loss
    if scaled.requires_grad:
        scaled.backward()
    return loss.item()
