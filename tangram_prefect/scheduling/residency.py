"""Which services are on one device. The manager keeps the real one, and the scheduler a copy."""

from collections.abc import Collection


class Residency:
    """`neighbours` is the node's list of them, which this one joins."""

    def __init__(self, budget: int, neighbours: list["Residency"]) -> None:
        self.budget = budget
        # Each service's bytes, least recently used first.
        self.sizes: dict[str, int] = {}
        self._neighbours = neighbours
        neighbours.append(self)

    def __contains__(self, service: str | None) -> bool:
        return service in self.sizes

    @property
    def free(self) -> int:
        return self.budget - sum(self.sizes.values())

    def has_only_replica(self, service: str) -> bool:
        return not any(service in other for other in self._neighbours if other is not self)

    def victims(self, room: int, spared: Collection[str] = ()) -> list[str] | None:
        """Whom to evict for this much room, or None if that cannot be done.

        The least recently used go first, but a service's only replica goes after spare ones.
        """
        chosen, free = [], self.free
        for service in sorted(self.sizes, key=self.has_only_replica) if free < room else ():
            if free < room and service not in spared:
                chosen.append(service)
                free += self.sizes[service]
        return chosen if free >= room else None

    def use(self, service: str, size: int, spared: Collection[str] = ()) -> None:
        """Make it resident, and the most recently used."""
        self.sizes.pop(service, None)
        for victim in self.victims(size, spared) or ():
            del self.sizes[victim]
        self.sizes[service] = size
