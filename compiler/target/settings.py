"""From what a user wrote to a `Config`, and back to JSON.

Overrides win over the file, the file over the board, and the board over the accelerator's defaults.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from compiler.errors import ConfigError
from compiler.target import objects, values
from compiler.target.accelerators import ACCELERATORS
from compiler.target.boards import BOARDS, Board
from compiler.target.config import Config
from compiler.target.ini import MODE_SECTION, SYSTEM_SECTION, IniFile
from compiler.target.memories import MEMORY_MODES, SYSTEMS, MemoryKind, MemoryMode, System, Target, default_target
from compiler.target.requirements import read_requirements, requirements_to_json
from compiler.target.values import quote

DEFAULT_ACCELERATOR = "ethos-u55-128"
MAX_CONFIG_BYTES = 256 * 1024

# Flags, form fields and their help are made from this table.
KEYS = {
    "board": "a preset for accelerator, system, memory_mode and sram_limit",
    "accelerator": f"one of {', '.join(ACCELERATORS)} (default {DEFAULT_ACCELERATOR})",
    "system": "clock and memories: a preset, a section of the .ini config, or a JSON object",
    "memory_mode": "what lies in which memory: a preset, a section of the .ini config, or a JSON object",
    "optimise": "performance (default) or size",
    "sram_limit": "a hard limit on SRAM, in bytes or as in 256KiB; none lifts a board's",
    "cpu_operators": "operators to keep on the CPU: types and indices, separated by commas, or all",
    "preserve_inputs": "never reuse an input's memory (default false)",
    "quantised_io": "drop the conversions from and to float at the model's edges (default false)",
    "verify": "check the result in the simulator against the reference kernels (default true)",
    "require": "a JSON object of max_flash, max_inference_ms, max_cpu_operators and cpu_kernels; unmet, the job fails",
}
SWITCHES = ("preserve_inputs", "quantised_io", "verify")
_STRATEGIES: dict[str, Literal["performance", "size"]] = {"performance": "performance", "size": "size"}


@dataclass(frozen=True)
class ResolvedConfig:
    config: Config
    warnings: tuple[str, ...]


def read_config(
    file: bytes | None = None, overrides: Mapping[str, Any] | None = None, known_accelerator: str | None = None
) -> ResolvedConfig:
    """`file` is JSON or a Vela .ini file. An override is a JSON value, or text as a flag or form field has it.

    `known_accelerator`, such as a compiled model's own, takes the default's place.
    """
    settings, ini = _read_file(file) if file is not None else ({}, None)
    settings |= overrides or {}
    values.check_keys(settings, KEYS)
    given = {key: value for key, value in settings.items() if value is not None}
    warnings: list[str] = []

    board = values.read_choice("board", given["board"], BOARDS) if "board" in given else None
    if known_accelerator and not board:
        given.setdefault("accelerator", known_accelerator)
    target = _read_target(given, board, ini, warnings)
    sram_limit = _read_limit(settings.get("sram_limit", board.sram_limit if board else None))
    mode = target.memory_mode
    if mode.cache == mode.arena and mode.cache_bytes is not None:
        target = replace(target, memory_mode=replace(mode, cache_bytes=None))
        if sram_limit is None:
            warnings.append(
                f"arena_cache_size={mode.cache_bytes} is only a hint in this memory mode, and is not applied. "
                "Set sram_limit to hold the model to a size."
            )
    require = given.get("require", {})
    config = Config(
        target,
        optimise=values.read_choice("optimise", given.get("optimise", Config.optimise), _STRATEGIES),
        sram_limit=sram_limit,
        cpu_operators=_read_cpu_operators(given.get("cpu_operators", [])),
        board=board.name if board else None,
        require=read_requirements(require if (members := _as_object("require", require)) is None else members),
        **{key: values.read_boolean(key, given[key]) for key in SWITCHES if key in given},
    )
    return ResolvedConfig(config, tuple(warnings))


def config_to_json(config: Config) -> dict[str, Any]:
    """Every key, in bytes and hertz. It reads back to an equal `Config`, even if presets change."""
    return {
        "board": config.board,
        "accelerator": config.target.accelerator.name,
        "system": objects.system_to_json(config.target.system),
        "memory_mode": objects.mode_to_json(config.target.memory_mode),
        "optimise": config.optimise,
        "sram_limit": config.sram_limit,
        "cpu_operators": "all" if config.cpu_operators == "all" else list(config.cpu_operators),
        **{key: getattr(config, key) for key in SWITCHES},
        "require": requirements_to_json(config.require),
    }


def _read_file(file: bytes) -> tuple[dict[str, Any], IniFile | None]:
    if file[4:8] == b"TFL3":
        raise ConfigError("The config is a TFLite model. Check that the model and the config have not changed places.")
    if len(file) > MAX_CONFIG_BYTES:
        raise ConfigError(f"The config is over {MAX_CONFIG_BYTES:,} bytes. Check that it is the right file.")
    text = file.decode(json.detect_encoding(file), errors="replace")
    if text.lstrip().startswith("{"):
        return values.parse_json(text, "The config"), None
    return {}, IniFile(text)


def _read_target(given: dict[str, Any], board: Board | None, ini: IniFile | None, warnings: list[str]) -> Target:
    if "accelerator" in given:
        accelerator = values.read_choice("accelerator", given["accelerator"], ACCELERATORS)
    elif board:
        accelerator = board.target.accelerator
    else:
        accelerator = ACCELERATORS[DEFAULT_ACCELERATOR]
        warnings.append(
            f"No accelerator was given, so this is for {DEFAULT_ACCELERATOR}. "
            "The model will not run on any other: set accelerator or board."
        )
    default = board.target if board else default_target(accelerator)
    system = _read_system(given.get("system"), default.system, ini, warnings)
    mode = _read_mode(given.get("memory_mode"), system, default.memory_mode, ini, warnings)
    target = Target(accelerator, system, mode)
    _check_ports(target)
    return target


def _read_system(value: object, default: System, ini: IniFile | None, warnings: list[str]) -> System:
    if (members := _as_object("system", value)) is not None:
        return objects.read_system(members, default)
    presets = SYSTEMS | {default.name: default}
    sections = ini.names(SYSTEM_SECTION) if ini else []
    name = _choose_name("system", value, default.name, sections, list(presets), warnings)
    return ini.system(name) if ini and name in sections else presets[name]


def _read_mode(
    value: object, system: System, default: MemoryMode, ini: IniFile | None, warnings: list[str]
) -> MemoryMode:
    if (members := _as_object("memory_mode", value)) is not None:
        return objects.read_mode(members, system, default)
    sections = ini.names(MODE_SECTION) if ini else []
    name = _choose_name("memory_mode", value, default.name, sections, list(MEMORY_MODES), warnings)
    return ini.memory_mode(name) if ini and name in sections else MEMORY_MODES[name]


def _as_object(key: str, value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return values.parse_json(value, f"Config key {key}")
    return value if isinstance(value, dict) else None


def _choose_name(
    key: str, value: object, default: str, sections: list[str], presets: list[str], warnings: list[str]
) -> str:
    """A section of the .ini file or, failing that, a preset."""
    if value is not None:
        name = values.read_choice(key, value, {name: name for name in (*sections, *presets)})
        if sections and name not in sections:
            warnings.append(f"The .ini config has no {key} {name}, so the preset of that name is used.")
        return name
    if len(sections) <= 1:
        return sections[0] if sections else default
    if default not in sections:
        message = f"The .ini config has several sections for {key}. Set {key} to one of: {', '.join(sections[:20])}."
        raise ConfigError(message, key=key)
    warnings.append(f"The .ini config has several sections for {key}, and {default} is used. Set {key} to choose.")
    return default


def _check_ports(target: Target) -> None:
    mode = target.memory_mode
    for area, port, kinds in (
        ("arena", mode.arena, (MemoryKind.SRAM, MemoryKind.DRAM)),
        ("cache", mode.cache, (MemoryKind.SRAM,)),
    ):
        kind = target.system.ports[port].kind
        if port == 1 and not target.accelerator.is_u65:
            cause = "which the Ethos-U55 can only read. Keep it on AXI0, as Shared_Sram and Sram_Only do"
        elif kind not in kinds:
            cause = f"where system {quote(target.system.name)} has {kind}. It needs {' or '.join(kinds)}"
            cause += ": choose another memory_mode or system"
        else:
            continue
        raise values.wrong("memory_mode", mode.name, f"It puts the {area} on AXI{port}, {cause}.")


def _read_limit(value: object) -> int | None:
    return None if str(value).strip().lower() in ("none", "null") else values.read_size("sram_limit", value)


def _read_cpu_operators(value: object) -> Literal["all"] | tuple[str | int, ...]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = values.parse_json(value, "Config key cpu_operators")
    elif isinstance(value, str):
        value = value.replace(",", " ").split()
    operators = tuple(dict.fromkeys(map(_read_operator, value if isinstance(value, list | tuple) else [value])))
    return "all" if "all" in operators else operators


def _read_operator(value: object) -> str | int:
    from compiler.tflite.schema import OPERATOR_NAMES  # loads NumPy, which most configs can do without

    if isinstance(value, str) and not value.strip().lstrip("-").isdecimal():
        return values.read_choice("cpu_operators", value, {name: name for name in ("all", *OPERATOR_NAMES.values())})
    return values.read_count("cpu_operators", value, 0, "an operator's index")
