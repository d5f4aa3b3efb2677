"""Carries reports from rank 0 to its trial. Train's controller would take only one every two seconds."""

import asyncio
from typing import Any

import ray

WINDOW = 512  # Reports that the workers may be ahead of Tune.


class ReportQueue:
    """An async actor. Calls to it can overtake each other, so reports carry numbers."""

    def __init__(self) -> None:
        self._reports: dict[int, Any] = {}
        self._answers: dict[int, asyncio.Future[bool]] = {}
        self._arrival = asyncio.Event()
        self._closed = False
        self._workers: list[Any] = []
        self._killing = False

    async def put(self, number: int, report: Any) -> bool:
        """Return once Tune has dealt with the report: True if the trial goes on."""
        if self._closed:
            return False
        self._reports[number] = report
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._arrival.set()
        return await answer

    async def take(self, number: int) -> Any:
        """The report with this number, or ``None`` if it will never come. Asking for it answers the one before."""
        if (answer := self._answers.pop(number - 1, None)) is not None:
            answer.set_result(True)
        while number not in self._reports and not self._closed:
            self._arrival.clear()
            await self._arrival.wait()
        return self._reports.pop(number, None)

    async def close(self) -> None:
        self._closed = True
        self._arrival.set()
        while self._answers:
            self._answers.popitem()[1].set_result(False)

    async def add_workers(self, actors: list[Any]) -> None:
        """Only Train's controller has the workers' handles, and it takes no calls while it starts them."""
        self._workers += actors
        if self._killing:
            await self.kill_workers()

    async def kill_workers(self) -> None:
        """Kill the workers, and any that are added later."""
        self._killing = True
        while self._workers:
            ray.kill(self._workers.pop())
