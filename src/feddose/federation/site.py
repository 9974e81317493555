"""A site: it owns its people's data and answers typed requests with typed replies."""

from dataclasses import dataclass, field

from feddose.cohort.holding import SiteData
from feddose.federation.request import Reply, Request, Withheld
from feddose.federation.state import Memory, MemoryStore, Store


@dataclass(frozen=True)
class Site:
    data: SiteData
    store: Store = field(default_factory=MemoryStore)

    def handle(self, request: Request[Reply]) -> Reply | Withheld:
        """A site under its minimum group still does its own part, such as scoring its people."""
        data = self.data
        reply = request.answer(data, Memory(self.store, request.at))
        may_add = request.guards_itself or data.is_large_enough or data.simulated
        tells = request.summed or request.tells_of_one_site()
        return Withheld() if tells and not may_add else reply
