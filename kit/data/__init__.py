"""Dataset builders: any ordinary data file as rows with a prompt, and splits that share no problem."""

from kit.data.chats import as_prompt
from kit.data.load import STAGE, load_rows, read_table
from kit.data.problems import problem_ids, row_key
from kit.data.splits import split_rows

__all__ = ["STAGE", "as_prompt", "load_rows", "problem_ids", "read_table", "row_key", "split_rows"]
