"""Installs a program from conda-forge into the user's cache folder, once."""

import asyncio
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from worker.logs import log

_CHANNEL = "conda-forge"


def cached_program(package: str, program: str, folder: str) -> Path:
    """`folder` is a name in the cache, and `program` a path in that."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "microkiln"
    prefix = cache / folder
    complete = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{folder}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A conda prefix cannot be renamed into place, so a mark tells a whole one from an interrupted one.
        if not (complete.exists() and (prefix / program).exists()):
            log.info("Fetching %s from %s into %s", package, _CHANNEL, prefix)
            shutil.rmtree(prefix, ignore_errors=True)
            if micromamba := shutil.which("micromamba"):
                options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", _CHANNEL]
                subprocess.run([micromamba, "create", *options, package], check=True)
            else:
                asyncio.run(_install_with_rattler(package, prefix))
            complete.touch()
    return prefix / program


async def _install_with_rattler(package: str, prefix: Path) -> None:
    import rattler  # large, and needed once

    packages = await rattler.solve([_CHANNEL], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, prefix, show_progress=False)
