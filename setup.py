"""Builds the hot loops: each module under compiler/ that has its C types in a .pxd beside it.

All else is in pyproject.toml. `python setup.py build_ext --inplace` rebuilds what has changed.
"""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Cython's own support code, built once and not into every module.
SUPPORT = "compiler._cython_support"
# Python's own -O3 and debug symbols only lengthen the first start. A fused multiply and add rounds otherwise than
# Python does, and the output must be the same on every machine.
FLAGS = ["-O1", "-g0", "-ffp-contract=off"]
# The weight codec's loops repay a longer build.
CODEC_FLAGS = [*FLAGS, "-O2", "-ftree-vectorize", "-fpeel-loops"]
# Verification's loops over whole tensors must be vectorised.
VECTORISED = {"compiler.sim.arithmetic", "compiler.sim.taps", "compiler.sim.transfer", "compiler.reference.loops"}


def flags_of(name):
    if name in VECTORISED:
        return [*FLAGS, "-O3"]
    return CODEC_FLAGS if "weight" in name else FLAGS


def extensions():
    sources = [types.with_suffix(".py") for types in sorted(Path("compiler").rglob("*.pxd"))]
    modules = {".".join(path.with_suffix("").parts): path.as_posix() for path in sources}
    modules[SUPPORT] = "build/cython/compiler/_cython_support.c"
    Path(modules[SUPPORT]).parent.mkdir(parents=True, exist_ok=True)
    built = cythonize(
        [Extension(name, [source], extra_compile_args=flags_of(name)) for name, source in modules.items()],
        build_dir="build/cython",
        nthreads=os.cpu_count(),
        shared_utility_qualified_name=SUPPORT,
        # Annotations are for mypy: a Python `int` there must not override the .pxd.
        compiler_directives={"language_level": 3, "annotation_typing": False, "auto_pickle": False},
    )
    for extension in built:
        # With no C compiler the modules run as plain Python. Set here, because cythonize drops the flag.
        extension.optional = True
    return built


if __name__ == "__main__":  # Cython's own processes may import this file
    setup(ext_modules=extensions(), options={"build_ext": {"parallel": os.cpu_count()}})
