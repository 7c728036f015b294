from typing import Annotated, Literal
from uuid import UUID

from llguidance import LLMatcher
from pydantic import BaseModel, Field

from kit.envs.remote.schemas import action_schema, choices, example, tools_schema


class Move(BaseModel):
    kind: Literal["move"]
    to: tuple[int, int]


class Plan(BaseModel):
    kind: Literal["plan"]
    then: "Plan | None" = None


class Order(BaseModel):
    metadata: dict = {}
    title: str = Field(min_length=3)
    count: int = Field(gt=4)
    what: Annotated[Move | Plan, Field(discriminator="kind")]
    tags: set[str] = set()
    key: UUID | None = None
    free: dict


def test_a_rich_schema_compiles_and_its_example_is_an_action():
    schema = action_schema(Order.model_json_schema())
    assert list(schema["properties"]) == ["title", "count", "what", "tags", "key", "free"]
    assert schema["properties"]["free"] == {"type": "object"}
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)) == ""
    assert Order.model_validate(example(schema)).count == 5
    assert choices(schema) is None


def test_few_actions_are_listed_and_many_are_not():
    def listed(most):
        class Drop(BaseModel):
            column: int = Field(ge=0, lt=most)
            hard: bool

        return choices(action_schema(Drop.model_json_schema()))

    assert listed(2) == [{"column": column, "hard": hard} for column in (0, 1) for hard in (True, False)]
    assert listed(10**12) is None


def test_each_tool_keeps_its_own_definitions():
    tools = [{"name": "order", "input_schema": Order.model_json_schema()}, {"name": "rest", "input_schema": {}}]
    schema = tools_schema(tools)
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)) == ""
    assert choices(schema["anyOf"][1]) == [{"tool_name": "rest", "arguments": {}}]
