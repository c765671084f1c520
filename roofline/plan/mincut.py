"""Minimises a cost over yes-or-no choices that reward agreeing, exactly, as a minimum cut."""

import math
from collections import deque
from collections.abc import Sequence

_YES, _NO = 0, 1  # the source and the sink
_EPSILON = 1e-12


class Choices:
    def __init__(self) -> None:
        self._costs = [0.0, 0.0]
        self._arcs: list[list[int]] = [[], []]
        self._head: list[int] = []  # an arc's reverse is at its index ^ 1
        self._room: list[float] = []

    def add(self) -> int:
        self._costs.append(0.0)
        self._arcs.append([])
        return len(self._costs) - 1

    def cost(self, choice: int, amount: float) -> None:
        """Paid if the choice is yes. May be negative."""
        self._costs[choice] += amount

    def cost_if_any(self, choices: Sequence[int], amount: float) -> None:
        if len(choices) == 1:
            self.cost(choices[0], amount)
        elif amount > 0:
            self.cost(some := self.add(), amount)
            for choice in choices:
                self._arc(choice, some, math.inf)

    def gain_if_all(self, choices: Sequence[int], amount: float) -> None:
        if len(choices) == 1:
            self.cost(choices[0], -amount)
        elif amount > 0:
            self.cost(every := self.add(), -amount)
            for choice in choices:
                self._arc(every, choice, math.inf)

    def solve(self) -> set[int]:
        """The choices to say yes to; ties go to no. Dinic's algorithm."""
        for choice, cost in enumerate(self._costs):
            if cost > 0:
                self._arc(choice, _NO, cost)
            elif cost < 0:
                self._arc(_YES, choice, -cost)
        while _NO in (level := self._levels()):
            self._saturate(level)
        return set(level)

    def _arc(self, tail: int, head: int, room: float) -> None:
        self._arcs[tail].append(len(self._head))
        self._arcs[head].append(len(self._head) + 1)
        self._head += [head, tail]
        self._room += [room, 0.0]

    def _levels(self) -> dict[int, int]:
        level, queue = {_YES: 0}, deque([_YES])
        while queue:
            tail = queue.popleft()
            for arc in self._arcs[tail] if tail != _NO else ():
                if self._room[arc] > _EPSILON and self._head[arc] not in level:
                    level[self._head[arc]] = level[tail] + 1
                    queue.append(self._head[arc])
        return level

    def _saturate(self, level: dict[int, int]) -> None:
        """Fills every path that climbs the levels to the sink, whatever its length, so chains take few rounds."""
        arcs, heads, room = self._arcs, self._head, self._room
        untried = list(map(len, arcs))  # of each choice's arcs, which are tried from the last
        path: list[int] = []
        while untried[_YES]:
            tail = heads[path[-1]] if path else _YES
            if tail == _NO:
                amount = min([room[arc] for arc in path])
                for arc in path:
                    room[arc] -= amount
                    room[arc ^ 1] += amount
                path.clear()
            elif not untried[tail]:
                untried[heads[path.pop() ^ 1]] -= 1
            else:
                arc = arcs[tail][untried[tail] - 1]
                head = heads[arc]
                if room[arc] > _EPSILON and (head == _NO or level.get(head) == level[tail] + 1):
                    path.append(arc)
                else:
                    untried[tail] -= 1
