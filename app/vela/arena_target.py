"""`arena_cache_size` in a shared arena: met where it can be, and a warning where it cannot, as build scripts expect."""

import json
from collections.abc import Callable
from dataclasses import replace

from compiler.errors import InputError
from compiler.npu.isa import Region
from compiler.pipeline import Result
from compiler.target.config import Config
from compiler.target.memories import Target


def compile_towards(target_bytes: int, config: Config, compile_with: Callable[[Config], Result]) -> Result:
    limit = target_bytes
    if config.target.is_sram(Region.CONSTANTS):
        # `sram_limit` then counts the constants too, and only a compilation tells their size.
        unlimited = compile_with(config)
        if arena_bytes(unlimited) <= target_bytes:
            return unlimited
        limit += constants_in_sram(unlimited, config.target)
    try:
        result = compile_with(replace(config, sram_limit=limit))
        if arena_bytes(result) <= target_bytes:
            return result
    except InputError as error:
        if error.code != "sram_limit_too_small":
            raise
    return compile_with(replace(config, optimise="size"))


def arena_bytes(result: Result) -> int:
    allocation = json.loads(result.artifacts["allocation.json"])
    return int(allocation["arena_bytes"] + allocation["state_bytes"])


def constants_in_sram(result: Result, target: Target) -> int:
    return int(result.summary["sram_bytes"]) - arena_bytes(result) if target.is_sram(Region.CONSTANTS) else 0


def shortfall(target_bytes: int, result: Result) -> str | None:
    if (needed := arena_bytes(result)) <= target_bytes:
        return None
    return (
        f"THE ARENA DOES NOT FIT. The smallest plan needs {needed:,} bytes, {needed - target_bytes:,} more than the "
        f"arena cache size of {target_bytes:,}. It was written all the same, and will not run in an arena of that size."
    )
