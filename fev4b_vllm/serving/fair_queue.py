"""Start-time fair queueing (Goyal et al. 1996): flows share a resource evenly by the size of their items."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

T = TypeVar("T")

_START = attrgetter("start")


@dataclass(eq=False)
class _Flow(Generic[T]):
    start: int = 0  # the virtual time at which its next item is due
    size: int = 0  # of its waiting items together
    items: OrderedDict[T, int] = field(default_factory=OrderedDict)  # with each one's size


class FairQueue(Generic[T]):
    """Each flow is first come, first served. It is charged only for the items that are popped."""

    def __init__(self) -> None:
        self._flows: dict[Hashable, _Flow[T]] = {}
        self._waiting: list[_Flow[T]] = []  # those that have items
        self._flow_of: dict[T, _Flow[T]] = {}
        self._virtual_time = 0
        self.size = 0

    def __len__(self) -> int:
        return len(self._flow_of)

    def push(self, name: Hashable, item: T, size: int) -> None:
        flow = self._flows.get(name) or self._flows.setdefault(name, _Flow())
        if not flow.items:
            flow.start = max(flow.start, self._virtual_time)  # so that an idle flow saves up no credit
            self._waiting.append(flow)
        flow.items[item] = size
        flow.size += size
        self.size += size
        self._flow_of[item] = flow

    def peek(self) -> T:
        return next(iter(min(self._waiting, key=_START).items))

    def pop(self) -> T:
        item = self.peek()
        flow = self._flow_of[item]
        self._virtual_time = flow.start
        flow.start += flow.items[item]
        self.discard(item)
        return item

    def discard(self, item: T) -> bool:
        """Returns whether the item was still waiting."""
        flow = self._flow_of.pop(item, None)
        if flow is None:
            return False
        size = flow.items.pop(item)
        flow.size -= size
        self.size -= size
        if not flow.items:
            self._waiting.remove(flow)
        return True

    def size_ahead(self, name: Hashable) -> int:
        """What would be served before a new item of that flow, short by less than one item of each other flow."""
        own = self._flows.get(name) or _Flow()
        due = max(own.start, self._virtual_time) + own.size
        return sum(min(flow.size, max(0, due - flow.start)) for flow in self._waiting)

    def discard_where(self, is_hopeless: Callable[[T, int], bool]) -> list[T]:
        """Asks about each item in the order of service, giving the size of the items that stay ahead of it."""
        turns = [(flow.start, order, iter(flow.items.items())) for order, flow in enumerate(self._waiting)]
        heapq.heapify(turns)
        ahead, discarded = 0, []
        while turns:
            start, order, items = heapq.heappop(turns)
            for item, size in items:
                if not is_hopeless(item, ahead):
                    ahead += size
                    heapq.heappush(turns, (start + size, order, items))
                    break
                discarded.append(item)
        for item in discarded:
            self.discard(item)
        return discarded
