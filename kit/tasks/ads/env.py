"""The review itself. Each turn shows the whole case file afresh, so a mid-episode row looks like any turn."""

import json
from collections.abc import Mapping

from kit.core import Step, parse_action
from kit.tasks.ads.signals import HISTORY, LABELS, PAGE

REGULATIONS, AUDIT = "query_regulations", "submit_audit"
VERDICTS = ("approve", "reject")
ACTIONS = (REGULATIONS, *LABELS, AUDIT, *VERDICTS)
MAX_STEPS = 8
HIGH_RISK = ("health", "financial", "minors")
UNCERTAIN = ("conflicting", "ambiguous")


class AdReview:
    """A whole review or, where the row has `setup_actions`, the one action that follows them."""

    def __init__(self, instructions: str, rewards: Mapping[str, float], reasoning: bool) -> None:
        self.instructions, self.rewards, self.reasoning = instructions, rewards, reasoning

    def reset(self, row: dict) -> list[dict]:
        self.case = row
        self.file = [f"Advert: {row['advert']}"]
        self.taken: set[str] = set()
        self.calls: list[str] = []
        self.failing = row["fails_once"]
        self.awaiting_retry: str | None = None
        self.refusal: str | None = None
        self.by_the_book = True
        self.steps = 0
        for action in row["setup_actions"] or []:
            self.act(action)
        return self._observe()

    def step(self, reply: str) -> Step:
        parsed = parse_action(reply, actions=ACTIONS)
        action = parsed["action_type"] if parsed else None
        if self.case["setup_actions"] is None:
            return self.act(action)
        right = action in self.right_actions()
        step = self.act(action)
        if self.refusal:
            parts = {"shaping": self.rewards["shaped_refused" if action else "shaped_unusable"]}
        else:
            parts = {"shaping": self.rewards["shaped_accepted"], **step.parts}
        return Step(step.observation, sum(parts.values()), True, right, parts)

    def right_actions(self) -> list[str]:
        """The actions that lead straight to the right verdict from here."""
        if REGULATIONS not in self.taken:
            return [REGULATIONS]
        if self.awaiting_retry:
            return [self.awaiting_retry]
        return self._missing() or [self.case["verdict"] if AUDIT in self.taken else AUDIT]

    def expert(self) -> str | None:
        """Where replies give their reasons, only a case that comes with its sums has a worked one."""
        action = self.right_actions()[0]
        if not self.reasoning:
            return write_action(action)
        return write_action(action, self._why(action)) if "sums" in self.case else None

    def act(self, action: str | None) -> Step:
        self.steps += 1
        parts = {"steps": self.rewards["step"]}
        if self.awaiting_retry:
            retried = action == self.awaiting_retry
            parts["recovery"] = self.rewards["recovery"] * (1 if retried else -1)
        self.refusal = self._objection(action)
        outcome = " (refused)" if self.refusal else " (failed)" if action == self.failing else ""
        self.calls.append(f"{action or 'no action'}{outcome}")
        done = success = False
        if self.refusal:
            parts["procedure"] = self.rewards["refused"]
            self.by_the_book = False
        elif action in VERDICTS:
            earned = action == self.case["verdict"] and AUDIT in self.taken
            parts["decision"] = self._decision_reward(action, earned)
            done, success = True, earned and self.by_the_book
        elif action:
            parts["procedure"] = self._carry_out(action)
        if not done and self.steps >= MAX_STEPS:
            parts["steps"] += self.rewards["out_of_steps"]
            done = True
        return Step(self._observe(), sum(parts.values()), done, success if done else None, parts)

    def _why(self, action: str) -> str:
        if action in VERDICTS:
            return self.case["sums"]
        if action == REGULATIONS:
            return "Rules first."
        if action == self.awaiting_retry:
            return "It failed, so retry."
        needed = ", ".join(LABELS[tool].lower() for tool in self.case["needs"])
        return f"Needed: {needed}. " + ("All in." if action == AUDIT else f"No {LABELS[action].lower()} yet.")

    def _missing(self) -> list[str]:
        return [tool for tool in self.case["needs"] if tool not in self.taken]

    def _objection(self, action: str | None) -> str | None:
        if action is None:
            return "invalid action"
        if action != REGULATIONS and REGULATIONS not in self.taken:
            return f"must call {REGULATIONS} first"
        if action in self.taken:
            return "that was done already"
        if action == AUDIT and self._missing():
            return "evidence is missing"
        if action in LABELS and AUDIT in self.taken:
            return "the audit closed the file"
        return None

    def _carry_out(self, action: str) -> float:
        if action == self.failing:
            # The outage is not the agent's fault, so the call is paid as if it had worked.
            self.failing, self.awaiting_retry = None, action
            self.file.append(f"API failure: retry {action}.")
            return self.rewards["progress"]
        self.taken.add(action)
        if action == AUDIT:
            self.file.append(f"Audit: {self.case['audit']}")
            return self.rewards["audit"]
        if action == REGULATIONS:
            self.file.append(f"Rules: {self.case['regulations']}")
            return self.rewards["progress"]
        self.file.append(f"{LABELS[action]}: {self.case['findings'][action]}")
        if action == self.awaiting_retry:
            self.awaiting_retry = None
            return 0.0
        return self.rewards["progress" if action in self.case["needs"] else "needless_tool"]

    def _decision_reward(self, verdict: str, earned: bool) -> float:
        # A verdict before the audit loses even when it is right, or guessing early would pay.
        reward = self.rewards["decision"] * (1 if earned else -1)
        if verdict == "approve" and self.case["verdict"] == "reject" and self.case["kind"] in HIGH_RISK:
            reward += self.rewards["high_risk_approved"]
        if self.case["kind"] in UNCERTAIN and not self.taken & {HISTORY, PAGE}:
            reward += self.rewards["uncertain_guess"]
        return reward

    def _observe(self) -> list[dict]:
        lines = [*self.file, f"Refused: {self.refusal}."] if self.refusal else self.file
        if self.reasoning:
            # A fresh context holds no earlier reply, and a model that cannot see what it did does it again.
            lines = [*lines, f"Your actions so far: {', '.join(self.calls) or 'none'}."]
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": "\n".join(lines)}]


def write_action(action: str, reasoning: str | None = None) -> str:
    why = {} if reasoning is None else {"reasoning": reasoning}
    return json.dumps({**why, "action_type": action})
