"""The driver's payload, and the command words in it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from compiler.errors import ModelError
from compiler.npu import isa
from compiler.target.accelerators import ACCELERATORS, Accelerator

_CONFIG_BITS_COMPARED = 0xF80000FF  # product, custom DMA, stream version and MACs; the driver ignores the SHRAM size


class Command(NamedTuple):
    offset: int  # bytes into the stream
    code: int
    param: int
    payload: int | None  # None for a command of one word, and for one that the stream's end cuts off

    @property
    def size_bytes(self) -> int:
        return 4 if self.payload is None else 8


_as_command = partial(tuple.__new__, Command)  # the constructor runs as Python, and there are many


def refusal(cause: str) -> ModelError:
    message = f"The Ethos-U driver would refuse this model: {cause}. Compile it again from its source."
    return ModelError(message, code="invalid_payload")


def read_payload(payload: bytes) -> tuple[Accelerator, bytes]:
    """The accelerator that a payload was made for, and its command stream."""
    if len(payload) % 4:
        raise refusal(f"its payload has {len(payload)} bytes, which is no whole number of words")
    words = memoryview(payload).cast("I")
    if not words or words[0] != isa.PAYLOAD_MAGIC:
        raise refusal(f"its payload starts with {payload[:4]!r} in place of b'COP1'")
    accelerator, stream, at = None, None, 1
    while at < len(words):
        action, word = words[at] & 0xFF, words[at]
        length = {isa.DriverAction.CONFIG.value: 2, isa.DriverAction.NOP.value: 0}.get(action)
        if action == isa.DriverAction.STREAM:
            length = (word >> 8 & 0xFF) << 16 | word >> 16
        at += 1
        if length is None:
            raise refusal(f"its payload holds the unknown action {action}")
        if at + length > len(words):
            raise refusal(f"its payload ends {4 * (at + length - len(words))} bytes early")
        if action == isa.DriverAction.CONFIG:
            accelerator = _accelerator(words[at], words[at + 1])
        elif action == isa.DriverAction.STREAM:
            if stream is not None:
                raise refusal("its payload holds two command streams")
            if at % 4:
                raise refusal(f"its command stream starts at byte {4 * at}, off a 16-byte boundary")
            if 4 * length >= isa.MAX_STREAM_BYTES:
                raise refusal("its command stream has 16 MiB or more")
            stream = payload[4 * at : 4 * (at + length)]
        at += length
    if accelerator is None or stream is None:
        raise refusal(f"its payload lacks the {'command stream' if accelerator else 'accelerator configuration'}")
    return accelerator, stream


def _accelerator(config_word: int, id_word: int) -> Accelerator:
    for accelerator in ACCELERATORS.values():
        if (accelerator.config_word ^ config_word) & _CONFIG_BITS_COMPARED == 0:
            if id_word >> 28 != isa.ARCHITECTURE_ID >> 28 or id_word >> 20 > isa.ARCHITECTURE_ID >> 20:
                raise refusal(f"it is for architecture {id_word >> 28}.{id_word >> 20 & 0xFF}, and the NPU has 1.0")
            return accelerator
    raise ModelError(
        f"The model was compiled for an NPU that is not supported (configuration word 0x{config_word:08x}). "
        f"Compile it for one of {', '.join(ACCELERATORS)}.",
        code="unsupported_accelerator",
    )


def read_commands(stream: bytes) -> tuple[Command, ...]:
    words = np.frombuffer(stream, "<u4").tolist()
    commands, at, count = [], 0, len(words)
    while at < count:
        word = words[at]
        if word & 0xC000 == isa.CMD1 and at + 1 < count:
            commands.append((4 * at, word & 0xFFFF, word >> 16, words[at + 1]))
            at += 2
        else:
            commands.append((4 * at, word & 0xFFFF, word >> 16, None))
            at += 1
    return tuple(map(_as_command, commands))


def unpack_fields(register: str, value: int) -> dict[str, int]:
    fields = isa.FIELDS[register]
    return {name: sum((value >> bit & 1) << i for i, bit in enumerate(bits)) for name, bits in fields.items()}


def signed(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> (bits - 1) & 1 else value
