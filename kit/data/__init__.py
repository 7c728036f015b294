"""Dataset builders: any ordinary data file as rows with a prompt, and splits that share none."""

from kit.data.load import STAGE, load_rows
from kit.data.splits import row_key, split_rows

__all__ = ["STAGE", "load_rows", "row_key", "split_rows"]
