"""Whether an iterator reads from SQLite, whose connections refuse to work in another thread.

A trial read can't tell, because a generator that has raised is finished. So this searches the objects that the iterator
holds, and the globals and attributes that its code names. It runs none of the caller's code.
"""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import CodeType, FunctionType

_DEPTH = 10
_PARTS = 100  # references followed from one object, which may be a long list of rows
_WIDTH = 2000  # objects at one depth


def is_bound_to_thread(iterator: Iterator[object]) -> bool:
    if not (sqlite3 := sys.modules.get("sqlite3")):
        return False
    bound = (sqlite3.Connection, sqlite3.Cursor)
    names = {"__iter__", "__next__", "__call__"}
    things: list[object] = [iterator]
    for _ in range(_DEPTH):
        names.update(*(_names_in(thing.__code__) for thing in things if type(thing) is FunctionType))
        parts = (part for thing in things for part in islice(_parts(thing, names), _PARTS) if gc.is_tracked(part))
        things = list({id(thing): thing for thing in (*things, *islice(parts, _WIDTH))}.values())
        if any(issubclass(type(thing), bound) for thing in things):
            return True
    return False


def _parts(thing: object, names: set[str]) -> Iterable[object]:
    if type(thing) is FunctionType:
        return [*(thing.__closure__ or ()), *_named(thing.__globals__, _names_in(thing.__code__))]
    if not type(thing).__dictoffset__ or type(thing) is partial:
        return gc.get_referents(thing)
    # Only named attributes count: a worker may take requests from `self.queue`, and save answers to `self.db`.
    spaces = (object.__getattribute__(thing, "__dict__"), *map(vars, type(thing).__mro__))
    return [part for space in spaces for part in _named(space, names)]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def _named(space: Mapping[str, object], names: set[str]) -> list[object]:
    return [space.get(name) for name in sorted(space.keys() & names)]
