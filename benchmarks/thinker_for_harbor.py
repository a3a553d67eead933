"""The same agent, as Harbor loads it."""

from harbor.agents.nop import NopAgent

from .thinker import work


class Thinker(NopAgent):
    async def run(self, instruction, environment, context):
        await work(instruction, environment.exec)
