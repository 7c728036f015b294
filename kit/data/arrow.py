"""Put rows in a `datasets.Dataset` that gives them back exactly. Imported only when one is wanted."""

import json
from typing import Any

import pyarrow
from datasets import Dataset, DatasetInfo, Features, Json
from datasets.fingerprint import generate_random_fingerprint

from kit.core.episodes import Row
from kit.core.errors import KitError


class ExactJson(Json):
    """The stock feature rounds floats, refuses large integers, and turns the text "7" into a number."""

    def encode_example(self, example_data: Any) -> str:
        return json.dumps(example_data)

    def decode_example(self, example_data: str, token_per_repo_id: Any = None) -> Any:
        return json.loads(example_data)


def to_dataset(rows: list[Row]) -> Dataset:
    arrays, features = {}, {}
    for name in rows[0]:
        arrays[name], features[name] = _column(name, [row[name] for row in rows])
    info = DatasetInfo(features=Features(features))
    # Left to itself, `datasets` would hash every row for a fingerprint.
    return Dataset(pyarrow.table(arrays), info=info, fingerprint=generate_random_fingerprint())


def _column(name: str, values: list[Any]) -> tuple[Any, Any]:
    """An Arrow array and its feature. Arrow's own types serve where they lose nothing, and JSON elsewhere."""
    shapes = {_shape(value) for value in values if value is not None}
    if len(shapes) > 1 or "irregular" in shapes:
        try:
            texts = [json.dumps(value) for value in values]
            if [json.loads(text) for text in texts] == values:
                return pyarrow.array(texts, pyarrow.json_()), ExactJson()
        except TypeError:
            pass  # Dates, bytes or images: Arrow may still hold them.
    try:
        column = Dataset.from_dict({name: values})
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise KitError(
            f'A Dataset cannot hold the column "{name}" ({error}). Use JSON values there, with text for keys.'
        ) from error
    return column.data.column(name), column.features[name]


def _shape(value: Any) -> Any:
    """Values of one shape fit one Arrow type."""
    if isinstance(value, dict):
        fields = tuple((key, _shape(item)) for key, item in value.items())
        regular = fields and all(isinstance(key, str) and shape != "irregular" for key, shape in fields)
        return fields if regular else "irregular"
    if isinstance(value, list):
        shapes = frozenset(map(_shape, value))
        return shapes if len(shapes) == 1 and "irregular" not in shapes else "irregular"
    return "irregular" if isinstance(value, int) and abs(value) >= 2**63 else type(value)
