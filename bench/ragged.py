"""Times lists of unlike lengths, and sizes never seen, on the CPU beside ONNX Runtime. Prints a Markdown table.

    .venv/bin/python bench/ragged.py
    .venv/bin/python bench/ragged.py --only MiniLM

The models come from Hugging Face. All rows but MiniLM's need PyTorch and transformers. Each turn builds a
new engine and a new session, and times their first pass, so whatever they do for a new size counts. Each figure is the
median over the turns.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this when it is imported.

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import anybatch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "exporters"))

Array = NDArray[Any]
Inputs = dict[str, Array]
# Starts a runtime, and gives the work to time.
Contender = Callable[[], Callable[[], Array]]

TEXTS = 256
STEPS = 100
SORTED_BATCH = 16


def session_for(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow whoever comes next.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def exported(name: str, folder: Path) -> Path:
    path = folder / f"{name.replace('/', '-')}.onnx"
    if not path.exists():
        import sequence_models

        sequence_models.export(name, path)
    return path


def text_list(file: str, _folder: Path, threads: int) -> dict[str, Contender]:
    """Log-normal lengths with a median of 67. Each contender gives the first token's features of each text."""
    from huggingface_hub import hf_hub_download

    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
    generator = np.random.default_rng(0)
    lengths = np.clip(generator.lognormal(np.log(67), 0.7, TEXTS), 4, 512).astype(int)
    texts = [generator.integers(1000, 30000, length) for length in lengths]

    def inputs_for(ids: Any, mask: Any, types: Any) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    def ours() -> Callable[[], Array]:
        engine = anybatch.build(model, device="cpu", threads=threads)
        inputs = inputs_for(texts, [np.ones_like(text) for text in texts], [np.zeros_like(text) for text in texts])
        return lambda: engine.run(inputs)["last_hidden_state"][:, 0]

    def peer(batch: int) -> Callable[[], Array]:
        session = session_for(model, threads)
        order = np.argsort(lengths)

        def run(members: Array) -> Any:
            ids = np.stack([np.pad(texts[i], (0, lengths[members[-1]] - lengths[i])) for i in members])
            return session.run(None, inputs_for(ids, (ids > 0).astype(np.int64), np.zeros_like(ids)))[0][:, 0]

        return lambda: np.concatenate([run(members) for members in order.reshape(-1, batch)])[np.argsort(order)]

    return {"anybatch": ours, "one at a time": partial(peer, 1), "sorted batches": partial(peer, SORTED_BATCH)}


def greedy_tokens(run: Callable[[Inputs], list[Array]], caches: list[str]) -> Array:
    ids = np.array([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])
    past = [np.zeros((1, 12, 0, 64), np.float32) for _ in caches]
    tokens = []
    for _ in range(STEPS):
        total = past[0].shape[2] + ids.shape[1]
        inputs = {"ids": ids, "mask": np.ones((1, total), np.int64), "positions": np.arange(total)[None, -ids.size :]}
        logits, *past = run(inputs | dict(zip(caches, past, strict=True)))
        ids = logits.argmax(-1)
        tokens.append(ids.item())
    return np.array(tokens)


def decoding(folder: Path, threads: int) -> dict[str, Contender]:
    model = exported("distilbert/distilgpt2", folder)

    def ours() -> Callable[[], Array]:
        engine = anybatch.build(model, device="cpu", threads=threads)
        return partial(greedy_tokens, lambda x: list(engine.run(x).values()), [x.name for x in engine.inputs[3:]])

    def peer() -> Callable[[], Array]:
        session = session_for(model, threads)
        return partial(greedy_tokens, partial(session.run, None), [x.name for x in session.get_inputs()[3:]])

    return {"anybatch": ours, "one at a time": peer}


def clip_list(folder: Path, threads: int) -> dict[str, Contender]:
    """Clips of 1 to 15 s. Each contender gives the first frame's logits of each."""
    model = exported("facebook/wav2vec2-base-960h", folder)
    generator = np.random.default_rng(0)
    clips = [generator.standard_normal(n, np.float32) for n in generator.integers(16_000, 240_000, 8)]

    def ours() -> Callable[[], Array]:
        engine = anybatch.build(model, device="cpu", threads=threads)
        return lambda: engine.run(clips)["logits"][:, 0]

    def peer() -> Callable[[], Array]:
        session = session_for(model, threads)
        return lambda: np.concatenate([session.run(None, {"audio": clip[None]})[0][:, 0] for clip in clips])

    return {"anybatch": ours, "one at a time": peer}


ROWS: dict[str, Callable[[Path, int], dict[str, Contender]]] = {
    f"MiniLM-L6, {TEXTS} texts": partial(text_list, "model.onnx"),
    f"MiniLM-L6 dynamically quantized, {TEXTS} texts": partial(text_list, "model_quantized.onnx"),
    f"distilgpt2, {STEPS} greedy steps": decoding,
    "wav2vec2-base, 8 clips": clip_list,
}


def timed(contender: Contender) -> tuple[float, Array]:
    work = contender()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the rows whose name contains this text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--exports", type=Path, default=Path("build"), help="keeps the exported models")
    arguments = parser.parse_args()

    print("| Seconds | anybatch | ONNX Runtime, one at a time | Sorted batches | Against the faster | Difference |")
    print("| --- |" + " ---: |" * 5)
    for title, contenders_for in ROWS.items():
        if arguments.only.lower() not in title.lower():
            continue
        contenders = contenders_for(arguments.exports, arguments.threads).values()
        turns = [[timed(contender) for contender in contenders] for _ in range(arguments.turns)]
        ours, *peers = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*turns, strict=True))
        got, expected = turns[0][0][1], turns[0][1][1]
        difference = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        cells = [f"{seconds:.2f}" for seconds in (ours, *peers)] + [""] * (2 - len(peers))
        print(f"| {title} | {' | '.join(cells)} | {min(peers) / ours:.2f}x | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
