"""Advice on the weights: the time spent waiting for them, and the flash that they take."""

from collections import Counter
from collections.abc import Iterator

from compiler import wording
from compiler.npu.isa import Region
from compiler.report.advice.advice import Advice, Facts
from compiler.verify.outcome import quoted
from compiler.wording import MEMORY_NAMES, percent, settings, size, time_of

_LEAST_SPARED = 0.1  # the least share of the time that is worth a line
_LEAST_SPEEDUP = 4  # of SRAM over the constants' memory, for a move to be sure to pay
_MANY_READS = 2  # of each constant, on average
_MOST_OF_LIMIT = 0.9  # another plan encodes the weights a little differently


def slow_constants(facts: Facts) -> Iterator[Advice]:
    target, performance = facts.config.target, facts.performance
    port, cycles = f"axi{target.port(Region.CONSTANTS)}", performance["cycles"]
    waiting = performance["cycles_by_bound"].get(port, 0)
    # A layer that no longer waits still has its MACs to do.
    spared = sum(
        min(layer["cycles_by_bound"].get(port, 0) / 2, layer["cycles"] - layer["macs"] / target.accelerator.macs)
        for layer in performance["layers"]
    )
    if target.is_sram(Region.CONSTANTS) or spared <= _LEAST_SPARED * cycles:
        return
    worst = max(performance["layers"], key=lambda layer: layer["cycles_by_bound"].get(port, 0))
    memory, moved = MEMORY_NAMES[performance["traffic"][port]["memory"]], performance["traffic"][port]
    holds_arena = target.port(Region.ARENA) == target.port(Region.CONSTANTS)
    what = "weights and feature maps" if holds_arena else "weights and tables"
    moved_bytes, stored = moved["read_bytes"] + moved["written_bytes"], facts.allocation["constant_bytes"]
    if not holds_arena and moved_bytes >= _MANY_READS * stored > 0:
        what += f" (the same {size(stored)}, {moved_bytes / stored:.0f} times over)"
    saved, share = time_of(spared, performance), spared / cycles
    text = (
        f"For {percent(waiting, cycles)} of its time the NPU is held back by {memory}, most of all in "
        f"{wording.layer(worst)}. It moves {size(moved_bytes)} of {what}. "
    )
    if sram := _sram_to_hold_all(facts):
        config = {"memory_mode": "Sram_Only"}
        text += (
            f"They would fit in SRAM: {settings(config)} should save roughly {saved}, in about {size(sram)}, "
            "if the firmware copies the model there."
        )
        yield Advice("constants_in_sram", "time", share, text, config)
    else:
        text += f"Halving that, or doubling the memory's bandwidth, would save about {saved}."
        yield Advice("slow_constants", "time", share, text)


def _sram_to_hold_all(facts: Facts) -> int | None:
    """None unless a limit is known that it fits with room to spare, and SRAM is far the faster."""
    target, limit, allocation = facts.config.target, facts.config.sram_limit, facts.allocation
    needed: int = allocation["total_sram_bytes"] + allocation["flash_bytes"]
    is_faster = target.stream_bytes_per_cycle(0) >= _LEAST_SPEEDUP * target.stream_bytes_per_cycle(1)
    return needed if limit and needed <= _MOST_OF_LIMIT * limit and target.is_sram(Region.ARENA) and is_faster else None


def largest_weights(facts: Facts) -> Iterator[Advice]:
    limit, flash = facts.config.require.max_flash, facts.summary["flash_bytes"]
    if limit is None or flash <= limit:
        return
    sizes: Counter[str] = Counter()
    for buffer in facts.allocation["buffers"]:
        if buffer["region"] == "constants":
            sizes[buffer["name"]] += buffer["size_bytes"]
    for name, largest in sizes.most_common(1):
        text = (
            f"The file is {size(flash - limit)} over max_flash. Its largest constant is {quoted(name)}, with "
            f"{size(largest)} ({percent(largest, flash)}): half as many weights there would save about "
            f"{size(largest / 2)}."
        )
        yield Advice("largest_weights", "flash", largest / 2 / flash, text)
