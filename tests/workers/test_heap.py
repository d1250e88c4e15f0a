"""Rolling Python objects back. It runs in a new Python, since it would roll pytest back too."""

import subprocess
import sys

import pytest

PROGRAM = """
import abc, collections, functools, sys, threading
from helpers.workers.rank.reuse.heap import HeapSnapshot

class Plain:
    def __init__(self):
        self.a, self.b = 1, [2]
    def method(self, x: int = 0) -> int:
        return 1

class Slotted:
    __slots__ = "filled", "empty"

class Abstract(abc.ABC):
    pass

def counter():
    count = 0
    def step(by):
        nonlocal count
        count += by
        return count
    return step

plain, slotted, step, local = Plain(), Slotted(), counter(), threading.local()
slotted.filled = 1
numbers = {"a": 1, "b": 2}
ordered = collections.OrderedDict(a=1, b=2)
things = [[1, 2], {1, 2}, collections.deque([1], 3), collections.defaultdict(list)]
limited, unlimited = functools.lru_cache(4)(abs), functools.cache(abs)

def look():
    return repr([
        plain.a, plain.b, hasattr(plain, "c"), plain.method(), hasattr(Plain.method, "tag"),
        slotted.filled, hasattr(slotted, "empty"), step(0), hasattr(local, "x"), numbers, ordered,
        things, limited.cache_info().currsize, unlimited.cache_info().currsize,
        issubclass(Plain, Abstract), "colorsys" in sys.modules,
    ])

def change():
    import colorsys
    plain.a, plain.c, local.x, slotted.empty = 1.0, 3, 1, 2
    plain.b.append(3)
    Plain.method.tag = Plain.method.__annotations__
    Plain.method = lambda self: 2
    del slotted.filled
    slotted.filled = 5
    step(1), limited(1), unlimited(1), Abstract.register(Plain)
    numbers["a"] = numbers.pop("a")
    ordered.move_to_end("a")
    things[0].reverse(), things[1].add(3), things[2].append(2), things[3]["new"]

def main():
    snapshot = HeapSnapshot(leave_out=[])
    before = look()
    for _ in range(2):
        change()
        assert look() != before
        assert (problem := snapshot.roll_back()) == "", problem
        assert look() == before, (look(), before)
    counter.__code__ = look.__code__
    assert snapshot.roll_back() == "a function was changed (counter)"

main()
"""


@pytest.mark.slow
def test_every_kind_of_object_is_put_back():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
