"""The loop that both Python drivers share. ../README.md describes its input and output."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

from pydantic import BaseModel

Json = dict[str, Any]


class OnProgress(Protocol):
    async def __call__(self, progress: float, total: float | None, message: str | None) -> None: ...


class Session(Protocol):
    """An open connection of one SDK."""

    @property
    def protocol_version(self) -> str: ...

    async def request(self, method: str, params: Json, on_progress: OnProgress | None) -> BaseModel:
        """Send a request. Cancelling the task cancels it on the server."""


@dataclass
class Target:
    url: str
    command: list[str] | None
    token: str | None
    era: str
    answers: bool

    @property
    def is_sse(self) -> bool:
        return urlsplit(self.url).path.startswith("/sse")

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.token is None else {"authorization": f"Bearer {self.token}"}


# Each answer quotes its question, so that a tool's result shows both directions.
def sample(max_tokens: int) -> Json:
    text = f"up to {max_tokens} tokens"
    return {"role": "assistant", "model": "none", "content": {"type": "text", "text": text}}


def elicit(message: str) -> Json:
    return {"action": "accept", "content": {"name": message, "response": message, "color": "blue"}}


ROOTS: Json = {"roots": [{"uri": "file:///work", "name": "work"}]}


async def serve(connect: Callable[[Target], AbstractAsyncContextManager[Session]]) -> None:
    """Answer steps until standard input ends."""
    while opening := await _next_step():
        async with connect(Target(**opening["params"])) as session:
            _Outcome().report(result={"protocolVersion": session.protocol_version})
            while (step := await _next_step()) and step["method"] != "close":
                await _perform(session, step)
        _Outcome().report(result={})


async def _perform(session: Session, step: Json) -> None:
    outcome = _Outcome()

    async def record(progress: float, total: float | None, message: str | None) -> None:
        outcome.progress.append({"progress": progress, "total": total, "message": message})
        if step["onProgress"] == "cancel":
            request.cancel()

    on_progress = record if "onProgress" in step else None
    request = asyncio.create_task(session.request(step["method"], step["params"], on_progress))
    await asyncio.wait([request])

    if request.cancelled():
        outcome.report(cancelled=True)
    elif error := request.exception():
        # Both SDKs keep a JSON-RPC error in this attribute of their exception.
        sent = getattr(error, "error", None)
        outcome.report(error=_dump(sent) if sent else {"message": repr(error)})
    else:
        outcome.report(result=_dump(request.result()))


@dataclass
class _Outcome:
    progress: list[Json] = field(default_factory=list)

    def report(self, **ending: object) -> None:
        print(json.dumps({"progress": self.progress, **ending}), flush=True)


async def _next_step() -> Json | None:
    line = await asyncio.to_thread(sys.stdin.buffer.readline)
    step: Json | None = json.loads(line) if line else None
    return step


def _dump(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
