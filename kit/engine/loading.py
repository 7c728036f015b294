"""Loading the policy that a run samples from and trains, in the main process or in a worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kit.engine.plans import Plan

if TYPE_CHECKING:
    from kit.engine.policy import Policy


@dataclass(frozen=True)
class Recipe:
    plan: Plan
    revision: str | None
    seed: int
    template_options: dict[str, Any] | None
    # TRL's options that start with "vllm_", without that. None where the kit samples by itself.
    vllm: dict[str, Any] | None

    def load(self) -> "Policy":
        from kit.engine.models import import_stack

        import_stack(self.plan)
        from kit.engine.policy import Policy
        from kit.engine.vllm.engines import attach_vllm, loader_options

        loading = loader_options(self.plan, self.vllm) if self.vllm else None
        policy = Policy(self.plan, self.revision, self.seed, self.template_options, loading)
        if self.vllm:
            attach_vllm(policy, self.vllm)
        return policy
