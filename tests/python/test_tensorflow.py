"""SavedModels and frozen graphs, taken as they are and judged by TensorFlow, which has an environment of its own."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import anybatch
from helpers import TENSORFLOW_PYTHON, random_pixels, relative_error

pytestmark = pytest.mark.full

EXPORT = """
import numpy as np, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

module = tf.Module()
module.filters = tf.Variable(tf.random.stateless_normal((3, 3, 3, 8), (0, 0)))

@tf.function(input_signature=[tf.TensorSpec((1, None, None, 3), tf.uint8, "pixels")])
def features(pixels):
    resized = tf.image.resize(tf.cast(pixels, tf.float32), (16, 16))
    return tf.reduce_mean(tf.nn.relu(tf.nn.conv2d(resized, module.filters, 2, "SAME")), (1, 2))

tf.saved_model.save(module, "export/saved_model", features)
frozen = convert_variables_to_constants_v2(features.get_concrete_function()).graph
tf.io.write_graph(frozen, ".", "frozen.pb", as_text=False)
np.save("expected.npy", np.concatenate([features(x[None]) for x in np.load("x.npy")]))
"""
RUN = """
import anybatch, numpy as np
[features] = anybatch.build("export").run(np.load("x.npy")).values()
np.save("module.npy", features)
"""


def test_the_module_takes_a_saved_model_and_the_command_a_frozen_graph(tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path(anybatch.__file__).parents[1])}
        subprocess.run([TENSORFLOW_PYTHON, *arguments], cwd=tmp_path, env=environment, check=True)

    np.save(tmp_path / "x.npy", np.stack([random_pixels(37, 53, seed) // (seed + 1) for seed in range(3)]))
    (tmp_path / "export.py").write_text(EXPORT)
    run("export.py")
    run("-c", RUN)
    run("-m", "anybatch", "build", "frozen.pb")
    run("-m", "anybatch", "run", "frozen.engine", "x.npy", "-o", "command.npy")
    for file in ("module.npy", "command.npy"):
        assert relative_error(np.load(tmp_path / file), np.load(tmp_path / "expected.npy")) < 1e-5
