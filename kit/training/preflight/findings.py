"""What the preflight found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from kit.core.errors import KitError


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "stop"]
    topic: str
    message: str

    def __str__(self) -> str:
        return f"{self.level:<8}{self.topic}: {self.message}"


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether training can work."""
        return all(finding.level != "stop" for finding in self.findings)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings))

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "findings": [asdict(finding) for finding in self.findings]}

    def enforced(self) -> "Report":
        if not self.ok:
            faults = "\n".join(str(finding) for finding in self.findings if finding.level != "ok")
            way_round = "check=False or --no-check would train all the same."
            raise KitError(f"This run cannot learn as it stands. ({way_round})\n{faults}")
        return self


def excerpt(text: object) -> str:
    """In quotes, and short enough for one line of a finding."""
    whole = str(text)
    return repr(whole if len(whole) <= 80 else whole[:77] + "...")
