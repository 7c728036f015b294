"""The built-in tasks."""

from kit.tasks.ads.task import ad_review

__all__ = ["ad_review"]
