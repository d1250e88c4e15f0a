"""Rolling every Python object of the process back to what it held at one moment.

A list of things to undo, such as hooks, patches and warning filters, would never be complete. But
each of them is a change to some dict, list or other object that existed before. The garbage
collector knows all of those, and `gc.get_referents` lists what each one points to. So we compare
those pointers, and put back the contents of whichever objects differ.

Replacing the rank after any change is no alternative, since every launch changes something.
"""

import abc
import functools
import gc
import operator
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

_BLOCK = 128  # Objects that are compared in one call, since a Python loop over all would be slow.
_CACHED_FUNCTION = type(functools.cache(len))
_ABC_CACHES = type(vars(abc.ABC)["_abc_impl"])
# These either cannot change, or change as our own code runs.
_NOT_WATCHED = {
    *(tuple, frozenset, weakref.ref, types.FrameType, types.GeneratorType),
    *(types.BuiltinFunctionType, types.MethodType, types.MappingProxyType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GenericAlias, types.UnionType),
}
# Functions get a dict on first use, but there are too many to give each one now.
_HAVE_NO_DICT = {dict, list, types.CellType, types.FunctionType}
_EMPTY = object()  # Stands for a slot or a cell that has no value.


class HeapSnapshot:
    """A record of what every Python object holds, to which `roll_back` returns them."""

    def __init__(self, leave_out: list[object]) -> None:
        """Remember the contents of every object, except `leave_out` and their attributes."""
        leave_out = [self, *leave_out]
        leave_out += [_instance_dict(obj) for obj in leave_out]
        objects = gc.get_objects()
        # A cache with a size limit is a linked list in C, which cannot be put back. It is emptied
        # now, and again before each rollback.
        cached = [obj for obj in objects if type(obj) is _CACHED_FUNCTION]
        self._limited_caches = [fn for fn in cached if fn.cache_info().maxsize]
        self._empty_limited_caches()

        watched = {id(obj): obj for obj in objects if type(obj) not in _NOT_WATCHED}
        self._class_of_dict: dict[int, type] = {}
        for obj in list(watched.values()):
            if type(obj) in _HAVE_NO_DICT:
                continue
            if issubclass(type(obj), type):
                [attributes] = gc.get_referents(vars(obj))  # The dict behind the read-only view.
                self._class_of_dict[id(attributes)] = obj
            elif (attributes := _instance_dict(obj)) is not None:
                watched[id(attributes)] = attributes
        # The collector does not list a dict that holds only numbers and strings.
        watched |= {id(obj): obj for obj in gc.get_referents(*objects) if type(obj) is dict}
        for obj in leave_out:
            watched.pop(id(obj), None)

        self._blocks: list[_Block] = []
        self._watch(watched.values())

    def _watch(self, objects: Iterable[object]) -> None:
        """Record these objects, in blocks of one class."""
        by_class: dict[int, list[object]] = {}
        for obj in objects:
            by_class.setdefault(id(type(obj)), []).append(obj)
        for alike in by_class.values():
            self._blocks += [_Block(alike[i : i + _BLOCK]) for i in range(0, len(alike), _BLOCK)]

    def _empty_limited_caches(self) -> None:
        for function in self._limited_caches:
            function.cache_clear()

    def roll_back(self) -> str:
        """Put everything back. Name an object for which that is impossible, or else return ""."""
        self._empty_limited_caches()
        blocks = [block for block in self._blocks if block.has_changed()]
        changed = [entry for block in blocks for entry in block.changed_entries()]
        # Freeing what the launch made can run its finalizers. That waits until all is back.
        _made_by_the_launch = gc.get_referents(*(obj for obj, _, _ in changed))
        for obj, _, contents in changed:
            self._put_back(obj, contents)
        for obj, pointers, _ in changed:
            # A set or a class may now list the same things in another order.
            same = sorted(map(id, gc.get_referents(obj))) == sorted(map(id, pointers))
            if not same and not self._accept_new_containers(obj, pointers):
                return f"a {type(obj).__name__} was changed ({getattr(obj, '__name__', 'unnamed')})"
        for block in blocks:
            if block.has_changed():  # Only in order, or by a container that was accepted.
                block.remember()
        return ""

    def _put_back(self, obj: Any, contents: Any) -> None:
        """Give one object the contents that `_copier` took from it."""
        kind = type(obj)
        if id(obj) in self._class_of_dict:
            _put_back_class(self._class_of_dict[id(obj)], obj, contents)
        elif issubclass(kind, dict):
            _put_back_dict(obj, contents)
        elif issubclass(kind, list):
            list.__setitem__(obj, slice(None), contents)
        elif issubclass(kind, set):
            set.clear(obj)
            set.update(obj, contents)
        elif issubclass(kind, deque):
            deque.clear(obj)
            deque.extend(obj, contents)
        else:
            for slot, value in zip(_slots(kind), contents, strict=True):
                if value is not _EMPTY:
                    slot.__set__(obj, value)
                elif _read_slot(slot, obj) is not _EMPTY:
                    slot.__delete__(obj)

    def _accept_new_containers(self, obj: object, before: list[object]) -> bool:
        """Return whether `obj` differs only by containers that Python made on first use.

        Those cannot be removed, so they are accepted, and watched from now on.
        """
        old, now = {id(x): x for x in before}, {id(x): x for x in gc.get_referents(obj)}
        added = [now[key] for key in now.keys() - old.keys()]
        removed = [old[key] for key in old.keys() - now.keys()]
        if type(obj) is _ABC_CACHES and not removed:  # The sets behind `isinstance` for an ABC.
            for cache in added:
                cache.clear()
        elif type(obj) is types.ModuleType and not removed:
            added = [x for x in added if type(x) is dict]  # A compiled module's caches.
        elif type(obj) is types.FunctionType:
            # Until they are first read, annotations are a flat tuple of names and values.
            annotations = obj.__annotations__
            flat = list(chain.from_iterable(annotations.items()))
            if any(x is not annotations and x is not vars(obj) for x in added):
                return False
            if any(type(x) is not tuple or not _identical(x, flat) for x in removed):
                return False
            if id(vars(obj)) not in old:
                vars(obj).clear()
            added = [x for x in (annotations, vars(obj)) if id(x) not in old]
        else:
            return False
        self._watch(added)
        return True


class _Block:
    """Objects of one class, with what each pointed to, and what is needed to put each back."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self._are_dicts = issubclass(type(objects[0]), dict)
        self._copy = _copier(type(objects[0]))
        self.remember()

    def remember(self) -> None:
        self._counts = list(map(len, map(gc.get_referents, self._objects)))
        self._contents: list[Any] = list(map(self._copy, self._objects))
        self._pointers = self._read_pointers()

    def _read_pointers(self) -> list[object]:
        pointers = gc.get_referents(*self._objects)
        if self._are_dicts:
            # `get_referents` leaves out keys that are strings. A new key always comes last.
            pointers += map(next, map(dict.__reversed__, self._objects), repeat(None))
        return pointers

    def has_changed(self) -> bool:
        return not _identical(self._read_pointers(), self._pointers)

    def changed_entries(self) -> Iterator[tuple[object, list[object], object]]:
        """Yield each changed object, with its earlier pointers and contents."""
        earlier = iter(self._pointers)
        for obj, count, contents in zip(self._objects, self._counts, self._contents, strict=True):
            pointers = list(islice(earlier, count))
            same_keys = not self._are_dicts or _identical(dict.keys(obj), contents)
            if not (same_keys and _identical(gc.get_referents(obj), pointers)):
                yield obj, pointers, contents


def _identical(first: Collection[object], second: Collection[object]) -> bool:
    """Return whether both hold the very same objects, in the same order."""
    # `==` would take 1.0 for 1, and would run any class's `__eq__`.
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _instance_dict(obj: object) -> dict[str, object] | None:
    """Return an object's `__dict__`. Python may only make it now, which must precede the record."""
    kind = type(obj)
    if not (kind.__dictoffset__ or issubclass(kind, threading.local)):
        return None
    base: Any = threading.local if issubclass(kind, threading.local) else object
    try:
        attributes = base.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


def _copier(kind: type) -> Callable[[Any], object]:
    """Return a function that copies an instance's contents, without running its class's code."""
    # No lambdas: one that is made after the snapshot would look like a leftover of a launch.
    if kind is dict:
        return dict.copy
    if issubclass(kind, dict):
        base: type[dict[object, object]] = OrderedDict if issubclass(kind, OrderedDict) else dict
        return functools.partial(_copy_items, base)
    for container in (list, set, deque):
        if issubclass(kind, container):
            return functools.partial(_copy_elements, container)
    return functools.partial(_copy_slots, _slots(kind))


def _copy_items(base: type[dict[object, object]], obj: dict[object, object]) -> object:
    return dict(base.items(obj))


def _copy_elements(base: type[Collection[object]], obj: Collection[object]) -> object:
    return tuple(base.__iter__(obj))


def _copy_slots(slots: list[types.MemberDescriptorType], obj: object) -> object:
    return tuple([_read_slot(slot, obj) for slot in slots]) if slots else ()


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    """Return the descriptors of what an instance holds outside its `__dict__`."""
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]


def _read_slot(slot: types.MemberDescriptorType, obj: object) -> object:
    try:
        return slot.__get__(obj)
    except (AttributeError, ValueError):
        return _EMPTY


def _put_back_dict(now: Any, before: dict[object, object]) -> None:
    """Give a dict its earlier items, in their earlier order."""
    # Change only what differs, since this may be the globals of code that is running.
    # A subclass's own methods could do anything. An OrderedDict's are needed, to keep its order.
    base: Any = OrderedDict if issubclass(type(now), OrderedDict) else dict
    for key in [key for key in base.keys(now) if key not in before]:
        base.__delitem__(now, key)
    for key, value in before.items():
        if dict.get(now, key, _EMPTY) is not value:
            base.__setitem__(now, key, value)
    if not _identical(base.keys(now), before):  # A key was removed, and so has lost its place.
        for key, value in before.items():
            base.__delitem__(now, key)
            base.__setitem__(now, key, value)


def _put_back_class(cls: type, now: dict[str, object], before: dict[str, object]) -> None:
    """Give a class its earlier attributes."""
    # A class must be changed with `setattr`, or Python goes on using its cached methods.
    # Python refuses `type`'s own method if a metaclass written in C, such as pybind11's, has one.
    for name in now.keys() - before.keys():
        try:
            type.__delattr__(cls, name)
        except TypeError:
            delattr(cls, name)
    for name, value in before.items():
        if now.get(name, _EMPTY) is not value:
            try:
                type.__setattr__(cls, name, value)
            except TypeError:
                setattr(cls, name, value)
