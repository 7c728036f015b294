"""The built-in tasks. They use only what the lower layers export, as a task of your own would."""

from kit.tasks.ads.task import ad_review
from kit.tasks.maths.task import math_python
from kit.tasks.reading.task import memory
from kit.tasks.repair.task import code_repair
from kit.tasks.screen.task import desktop

__all__ = ["ad_review", "code_repair", "desktop", "math_python", "memory"]
