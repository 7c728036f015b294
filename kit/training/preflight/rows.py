"""Checks on the rows alone."""

from collections.abc import Iterator

from kit.data import row_key
from kit.data.splits import MOST_TEST_ROWS
from kit.envs.task import Task
from kit.training.preflight.findings import Finding


def check_rows(task: Task) -> Iterator[Finding]:
    trained = set(map(row_key, task.train))
    leaks = {name: [row for row in getattr(task, name) if row_key(row) in trained] for name in ("test", "dev")}
    for name, leaked in leaks.items():
        if leaked:
            yield Finding(
                "stop" if name == "test" and len(leaked) > 0.05 * len(task.test) else "warning",
                "leak",
                f"{len(leaked)} of the {len(getattr(task, name))} {name} rows are training rows too, such as "
                f"{leaked[0].get('prompt', leaked[0])!r:.80}, so a gain on them proves nothing. "
                f"Remove them, or give {name}= a number and let the kit split the rows by prompt.",
            )
    if not any(leaks.values()):
        yield Finding("ok", "leak", "no held-out row is a training row")
    if len(task.test) < MOST_TEST_ROWS // 2:
        yield Finding(
            "warning",
            "test size",
            f"with {len(task.test)} test rows only a very large gain can be told from luck. "
            f"Hold out about {MOST_TEST_ROWS} with test=.",
        )
