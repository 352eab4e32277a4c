"""Whose jobs and models a request may reach."""

from typing import Annotated

from fastapi import Depends, Request

from worker.keys import LOCAL


async def _owner(request: Request) -> str:
    owner: str = getattr(request.state, "owner", LOCAL)
    return owner


Owner = Annotated[str, Depends(_owner)]
