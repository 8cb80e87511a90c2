"""Drives mcp 1.x, which knows only the legacy era."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from mcp import ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import AnyUrl, BaseModel

from driver import ROOTS, Json, OnProgress, Target, elicit, sample, serve


@dataclass
class Session:
    client: ClientSession
    protocol_version: str

    async def request(self, method: str, params: Json, on_progress: OnProgress | None) -> BaseModel:
        match method:
            case "tools/list":
                return await self.client.list_tools()
            case "tools/call":
                return await self._call_tool(params, on_progress)
            case "resources/list":
                return await self.client.list_resources()
            case "resources/templates/list":
                return await self.client.list_resource_templates()
            case "resources/read":
                return await self.client.read_resource(AnyUrl(params["uri"]))
            case "prompts/list":
                return await self.client.list_prompts()
            case "prompts/get":
                return await self.client.get_prompt(**params)
            case "completion/complete":
                ref = types.CompleteRequestParams.model_validate(params).ref
                return await self.client.complete(ref, params["argument"])
        raise ValueError(f"no such step: {method}")

    async def _call_tool(self, params: Json, on_progress: OnProgress | None) -> BaseModel:
        # This SDK leaves cancelling to its user, yet has no public way to learn a request's id.
        request_id = self.client._request_id
        try:
            return await self.client.call_tool(**params, progress_callback=on_progress)
        except asyncio.CancelledError:
            cancelled = types.CancelledNotification(
                params=types.CancelledNotificationParams(requestId=request_id)
            )
            await self.client.send_notification(types.ClientNotification(cancelled))
            raise


async def _sample(
    context: object, params: types.CreateMessageRequestParams
) -> types.CreateMessageResult:
    return types.CreateMessageResult.model_validate(sample(params.maxTokens))


async def _elicit(context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
    return types.ElicitResult.model_validate(elicit(params.message))


async def _roots(context: object) -> types.ListRootsResult:
    return types.ListRootsResult.model_validate(ROOTS)


def _transport(target: Target, http: httpx.AsyncClient) -> AbstractAsyncContextManager[Any]:
    if target.command:
        return stdio_client(
            StdioServerParameters(command=target.command[0], args=target.command[1:])
        )
    if target.is_sse:
        return sse_client(target.url, headers=target.headers)
    return streamable_http_client(target.url, http_client=http)


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Session]:
    async with (
        httpx.AsyncClient(headers=target.headers, timeout=None, trust_env=False) as http,
        _transport(target, http) as (read, write, *_),
        ClientSession(
            read,
            write,
            sampling_callback=_sample if target.answers else None,
            elicitation_callback=_elicit if target.answers else None,
            list_roots_callback=_roots if target.answers else None,
        ) as client,
    ):
        greeting = await client.initialize()
        yield Session(client, str(greeting.protocolVersion))


if __name__ == "__main__":
    asyncio.run(serve(connect))
