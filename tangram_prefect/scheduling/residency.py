"""Which services are on one device. The manager keeps the real one, and the scheduler a copy."""

from collections.abc import Collection


class Residency:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        # Each service's bytes, least recently used first.
        self.sizes: dict[str, int] = {}

    def __contains__(self, service: str | None) -> bool:
        return service in self.sizes

    @property
    def free(self) -> int:
        return self.budget - sum(self.sizes.values())

    def victims(self, room: int, spared: Collection[str] = ()) -> list[str] | None:
        """Whom to evict for this much room, or None if that cannot be done."""
        chosen, free = [], self.free
        for service, size in self.sizes.items():
            if free < room and service not in spared:
                chosen.append(service)
                free += size
        return chosen if free >= room else None

    def use(self, service: str, size: int, spared: Collection[str] = ()) -> None:
        """Make it resident, and the most recently used."""
        self.sizes.pop(service, None)
        for victim in self.victims(size, spared) or ():
            del self.sizes[victim]
        self.sizes[service] = size
