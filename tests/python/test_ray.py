"""`anybatch.ray` on a real cluster of this machine alone."""

import os
import signal

import numpy as np
import pytest

import anybatch
from helpers import classifier, parse_model, random_array, random_pixels

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray then takes the loopback address for its own.
        import ray

        import anybatch.ray  # noqa: F401

        # Even with both off, Ray starts the dashboard's process, which asks cloud providers' addresses where it runs.
        patch.setattr(ray._private.services, "start_api_server", lambda *_, **__: (None, None))

        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _node_ip_address="127.0.0.1",
        )
        yield ray
        ray.shutdown()


def rows_by_id(dataset):
    return sorted(dataset.take_all(), key=lambda row: row["id"])


@pytest.mark.parametrize(("blocks", "batch_size"), [(1, 128), (7, 3)])
def test_rows_do_not_depend_on_the_blocks(ray, blocks, batch_size):
    engine = anybatch.build(classifier(), device="cpu")
    x = random_array(40, 3, 32, 32)
    dataset = ray.data.from_items([{"id": i, "x": row} for i, row in enumerate(x)], override_num_blocks=blocks)
    result = anybatch.ray.run(
        engine, dataset, columns={"images": "x"}, keep=["id"], batch_size=batch_size, cpus_per_actor=1
    )
    np.testing.assert_array_equal(np.stack([row["logits"] for row in rows_by_id(result)]), engine.run(x)["logits"])


def test_images_of_any_size_and_ragged_outputs(ray):
    model = parse_model("neg (float[1,H,W,3] image) => (float[1,H,W,3] y) { y = Neg(image) }")
    images = [random_pixels(4 + i, 9 - i, seed=i) for i in range(5)]
    dataset = ray.data.from_items([{"id": i, "image": image} for i, image in enumerate(images)], override_num_blocks=2)
    result = anybatch.ray.run(
        anybatch.build(model, device="cpu", preprocess="stretch"), dataset, keep=["id"], images=True
    )
    for row, image in zip(rows_by_id(result), images, strict=True):
        np.testing.assert_array_equal(row["y"], -image.astype(np.float32), strict=True)


def test_an_actor_that_dies_half_way_loses_no_row(ray, tmp_path, monkeypatch):
    died = tmp_path / "died"

    class Mortal(anybatch.ray._Actor):
        def __call__(self, block):
            if 20 in block["id"] and not died.exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(block)

    monkeypatch.setattr(anybatch.ray, "_Actor", Mortal)
    engine = anybatch.build(classifier(), device="cpu")
    x = random_array(40, 3, 32, 32)
    dataset = ray.data.from_items([{"id": i, "images": row} for i, row in enumerate(x)], override_num_blocks=8)
    rows = rows_by_id(anybatch.ray.run(engine, dataset, keep=["id"], batch_size=5))
    assert died.exists()
    np.testing.assert_array_equal(np.stack([row["logits"] for row in rows]), engine.run(x)["logits"])
