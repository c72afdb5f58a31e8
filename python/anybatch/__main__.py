"""The `anybatch` command of an installed package: hands over to the program inside it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from anybatch import Error, _tensorflow

PROGRAM = Path(__file__).parent / "bin" / "anybatch"


def run_converted(place: int, model: Path) -> int:
    """Runs the program with an ONNX file instead of the TensorFlow model that the argument at `place` names."""
    words = list(sys.argv)
    if words[1] == "build" and not any(word.startswith(("-o", "--output")) for word in words):
        words[place + 1 : place + 1] = ["--output", str(Path(words[place]).resolve().with_suffix(".engine"))]
    if not {"-q", "--quiet"} & set(words):
        print("converting the model with tf2onnx; `anybatch build` keeps the result", file=sys.stderr)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the converted model is removed.
    try:
        with _tensorflow.as_onnx(model) as converted:
            words[place] = str(converted)
            status = subprocess.call(words, executable=PROGRAM)
            return status if status >= 0 else 128 - status
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> None:
    for place in range(2, len(sys.argv)):
        if model := _tensorflow.find_model(Path(sys.argv[place])):
            sys.exit(run_converted(place, model))
    # Python ignores SIGPIPE, and a program that inherited that would outlive `anybatch run ... | head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(PROGRAM, sys.argv)


if __name__ == "__main__":
    main()
