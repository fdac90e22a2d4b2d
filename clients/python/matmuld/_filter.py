"""Filters on a document's metadata, in the MongoDB form that LangChain's stores share."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Test: TypeAlias = Callable[[Mapping[str, Any]], bool]

_COMPARISONS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "$eq": ("==", operator.eq),
    "$gt": (">", operator.gt),
    "$gte": (">=", operator.ge),
    "$lt": ("<", operator.lt),
    "$lte": ("<=", operator.le),
    "$in": ("in", lambda value, values: value in values),
}
_OPPOSITES = {"$ne": "$eq", "$nin": "$in"}


def _conditions(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping) and given:
        return given
    return {"$in" if isinstance(given, list | tuple | set) else "$eq": given}


def _compare(key: str, name: str, operand: Any) -> Test:
    if _OPPOSITES.get(name, name) not in _COMPARISONS:
        known = ", ".join([*_COMPARISONS, *_OPPOSITES])
        raise ValueError(f'the filter on "{key}" has {name!r}; the operators are {known}')
    if name in ("$in", "$nin") and not isinstance(operand, list | tuple | set):
        raise ValueError(f'{name} on "{key}" takes a list, got {operand!r}')
    compare = _COMPARISONS[_OPPOSITES.get(name, name)][1]

    def test(metadata: Mapping[str, Any]) -> bool:
        try:
            return compare(metadata.get(key), operand) != (name in _OPPOSITES)
        except TypeError:  # a missing value, or text beside a number, is neither less nor greater
            return name in _OPPOSITES

    return test


def _clause(key: str, given: Any) -> Test:
    if key == "$not":
        inner = make_test(given)
        return lambda metadata: not inner(metadata)
    if key in ("$and", "$or"):
        tests = [make_test(part) for part in given]
    elif key.startswith("$"):
        raise ValueError(f"the filter has {key!r}; filters combine with $and, $or and $not")
    else:
        tests = [_compare(key, name, operand) for name, operand in _conditions(given).items()]
    combine = any if key == "$or" else all
    return lambda metadata: combine(test(metadata) for test in tests)


def make_test(filter: Mapping[str, Any]) -> Test:
    if not isinstance(filter, Mapping):
        raise ValueError(f'a filter is a dict such as {{"year": {{"$gte": 2020}}}}, got {filter!r}')
    tests = [_clause(key, given) for key, given in filter.items()]
    return lambda metadata: all(test(metadata) for test in tests)


def _is_exact(kind: type, value: Any) -> bool:
    """Whether the daemon compares this with an attribute of that kind as Python does."""
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**53
    return type(value) is kind and (not isinstance(value, float) or math.isfinite(value))


def make_where(filter: Mapping[str, Any], attributes: Mapping[str, type], params: dict[str, Any]) -> str:
    """A table's `where` that passes at least what the filter does, or "". Adds its values to `params`."""
    parts = []
    for key, given in filter.items():
        if key in ("$and", "$or"):
            own = dict(params)
            inner = [make_where(part, attributes, own) for part in given]
            if any(inner) and (key == "$and" or all(inner)):
                parts.append("(" + f" {key[1:]} ".join(part for part in inner if part) + ")")
                params.update(own)
        elif kind := attributes.get(key):
            for name, operand in _conditions(given).items():
                values = list(operand) if name == "$in" else [operand]
                applies = name in _COMPARISONS and (kind in (int, float) or name in ("$eq", "$in"))
                if applies and values and all(_is_exact(kind, value) for value in values):
                    parts.append(f"{key} {_COMPARISONS[name][0]} @p{len(params)}")
                    params[f"p{len(params)}"] = values if name == "$in" else operand
    return " and ".join(parts)
