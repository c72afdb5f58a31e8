"""Times 8-bit builds in passes of FP32 over their samples: python bench/calibration.py MODEL FOLDER PREPROCESS [DEVICE]

It counts CPU time on one thread, or the clock's time on a GPU. A build includes all its compiling.
"""

import sys
import time
from pathlib import Path

import anybatch


def main(model: str, folder: str, preprocess: str, device: str = "cpu") -> None:
    clock = time.process_time if device == "cpu" else time.perf_counter
    files = sorted(Path(folder).glob("*.jpg"))
    engine = anybatch.build(model, device=device, threads=1, preprocess=preprocess)
    engine.run(files[:10])
    start = clock()
    for first in range(0, len(files), 10):
        engine.run(files[first : first + 10])
    one_pass = clock() - start
    for precision in ("int8", "fp8"):
        start = clock()
        engine = anybatch.build(
            model, device=device, threads=1, preprocess=preprocess, precision=precision, calib=files
        )
        seconds = clock() - start
        layers = engine.report["layers"]
        in_8_bits = sum(layer["multiply_adds"] for layer in layers if layer["precision"] in ("int8", "fp8"))
        share = in_8_bits / sum(layer["multiply_adds"] for layer in layers)
        print(f"{precision}: {seconds:.1f} s, or {seconds / one_pass:.1f} passes; {share:.0%} in 8 bits")


if __name__ == "__main__":
    main(*sys.argv[1:])
