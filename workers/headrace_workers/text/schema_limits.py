"""The largest schemas that are enforced. docs/api.md states these limits."""

from collections.abc import Iterator
from typing import Any

from headrace_workers.errors import BadRequest

PROPERTIES = 5000  # in all
OPTIONAL_PROPERTIES = 500  # of one object: the cost of a mask grows with their square
BRANCHES = 1000  # of one anyOf or oneOf
REFERENCES = 500  # different targets of $ref: the compiler recurses along a chain of them


def check_schema(schema: dict[str, Any], what: str, field: str) -> None:
    def check(count: int, limit: int, things: str) -> None:
        if count > limit:
            raise BadRequest(
                f"{what} cannot be enforced: there are {count:,} {things}, and the limit is "
                f"{limit:,}. Simplify the schema.",
                field,
                "invalid_json_schema",
            )

    total, targets = 0, set()
    for node in _objects(schema):
        properties, required = node.get("properties"), node.get("required")
        if isinstance(properties, dict):
            total += len(properties)
            named = set(map(str, required)) if isinstance(required, list) else set()
            optional = properties.keys() - named
            check(len(optional), OPTIONAL_PROPERTIES, "optional properties in one object")
        for keyword in ("anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                check(len(node[keyword]), BRANCHES, f"branches in one {keyword}")
        if isinstance(node.get("$ref"), str):
            targets.add(node["$ref"])
    check(total, PROPERTIES, "properties")
    check(len(targets), REFERENCES, "targets of $ref")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    unvisited = [value]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, dict):
            yield value
            unvisited += value.values()
        elif isinstance(value, list):
            unvisited += value
