"""What a transform can learn, while the pipeline is built, of the transforms that lead to it.

Users' steps may lie between ours, and pass on only what they understand. So a transform leaves a
mark on its output, and a later one finds that by walking back through Beam's graph.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_MARKS = "beam_io_marks"


def mark(elements: Any, value: object) -> None:
    """Leaves a value on a PCollection, for the transforms after it."""
    setattr(elements, _MARKS, (*getattr(elements, _MARKS, ()), value))


def find(elements: Any, kind: type[T], side_inputs: bool = False) -> Iterator[T]:
    """Yields the marks of a kind on a PCollection and on those that it is made from."""
    waiting, seen = [elements], set()
    while waiting:
        if id(found := waiting.pop()) in seen:
            continue
        seen.add(id(found))
        yield from (value for value in getattr(found, _MARKS, ()) if isinstance(value, kind))
        if (producer := getattr(found, "producer", None)) is not None:
            waiting += producer.inputs
            waiting += [side.pvalue for side in producer.side_inputs if side_inputs]
