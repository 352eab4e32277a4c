"""Coverage-guided fuzzing of the three readers, with atheris: `python -m tests.fuzz.readers model|config|stream`.

A reader may raise `InputError`. Any other exception is a finding, and so is an input that takes over 5 s or 1 GiB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

_CAPS = ("-timeout=5", "-rss_limit_mb=1024", "-max_len=8192")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=("model", "config", "stream"))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--folder", type=Path, help="keeps the inputs and the findings, to go on from them later")
    options = parser.parse_args()
    try:
        import atheris
    except ImportError:
        sys.exit("This needs atheris: pip install atheris")
    with atheris.instrument_imports(include=["compiler.tflite", "compiler.target", "compiler.sim"]):
        from tests.fuzz.reader_targets import TARGETS, attempt

    read, samples = TARGETS[options.reader]
    folder = options.folder or Path(tempfile.mkdtemp(prefix=f"fuzz-{options.reader}-"))
    (inputs := folder / "inputs").mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples()):
        (inputs / f"sample-{number}").write_bytes(sample)
    flags = (*_CAPS, f"-max_total_time={options.seconds}", f"-artifact_prefix={folder}/", "-print_final_stats=1")
    atheris.Setup([sys.argv[0], str(inputs), *flags], lambda data: attempt(read, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
