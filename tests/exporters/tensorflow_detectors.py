"""Exports a detector of the TensorFlow Object Detection API with random weights: NAME FOLDER gives FOLDER/saved_model.

Sizes and thresholds are those of the API's COCO models. Each class adds to the graph, so only SSD has all 90.
"""

import os
import sys
import tempfile
from unittest.mock import MagicMock

# The API was written for Keras 2 and protobuf 3.
os.environ |= {"TF_USE_LEGACY_KERAS": "1", "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}

import numpy as np
import tensorflow as tf
import tf_keras

sys.modules["keras.applications"] = MagicMock(resnet=tf_keras.src.applications.resnet)
# Imported for other detectors than these, and heavy to install.
for unused in ("tensorflow_io", "official.legacy.image_classification.efficientnet"):
    sys.modules[unused] = MagicMock()

from google.protobuf import text_format  # noqa: E402
from object_detection import exporter_lib_v2  # noqa: E402
from object_detection.builders import model_builder  # noqa: E402
from object_detection.protos import pipeline_pb2  # noqa: E402

LAYERS = "regularizer { l2_regularizer {} } initializer { truncated_normal_initializer {} }"
NORMED = f"{LAYERS} activation: RELU_6 batch_norm {{ scale: true }}"
SSD = f"""ssd {{
    num_classes: 90
    image_resizer {{ fixed_shape_resizer {{ height: 300 width: 300 }} }}
    feature_extractor {{
        type: "ssd_mobilenet_v2_keras" conv_hyperparams {{ {NORMED} }} override_base_feature_extractor_hyperparams: true
    }}
    box_coder {{ faster_rcnn_box_coder {{}} }}
    matcher {{ argmax_matcher {{}} }}
    similarity_calculator {{ iou_similarity {{}} }}
    box_predictor {{
        convolutional_box_predictor {{ kernel_size: 1 use_dropout: false conv_hyperparams {{ {NORMED} }} }}
    }}
    anchor_generator {{ ssd_anchor_generator {{ aspect_ratios: [1, 2, 0.5, 3, 0.3333] }} }}
    post_processing {{ batch_non_max_suppression {{ score_threshold: 1e-8 }} score_converter: SIGMOID }}
    loss {{ classification_loss {{ weighted_sigmoid {{}} }} localization_loss {{ weighted_smooth_l1 {{}} }} }}
}}"""


def faster_rcnn(extractor, crop, pool):
    return f"""faster_rcnn {{
        num_classes: 10
        image_resizer {{
            keep_aspect_ratio_resizer {{ min_dimension: 640 max_dimension: 640 pad_to_max_dimension: true }}
        }}
        feature_extractor {{ type: "{extractor}" }}
        first_stage_anchor_generator {{
            grid_anchor_generator {{ scales: [0.25, 0.5, 1, 2] aspect_ratios: [0.5, 1, 2] }}
        }}
        first_stage_box_predictor_conv_hyperparams {{ {LAYERS} }}
        initial_crop_size: {crop} maxpool_kernel_size: {pool} maxpool_stride: {pool}
        second_stage_box_predictor {{ mask_rcnn_box_predictor {{ fc_hyperparams {{ op: FC {LAYERS} }} }} }}
        second_stage_post_processing {{
            batch_non_max_suppression {{ max_total_detections: 300 }} score_converter: SOFTMAX
        }}
    }}"""


DETECTORS = {
    "ssd_mobilenet_v2": SSD,
    "faster_rcnn_resnet50": faster_rcnn("faster_rcnn_resnet50_keras", crop=14, pool=2),
    "faster_rcnn_inception_resnet_v2": faster_rcnn("faster_rcnn_inception_resnet_v2_keras", crop=17, pool=1),
}


def make_variables(model):
    """All different, since a converter merges constants that are equal."""
    tf.function(lambda: model.predict(*model.preprocess(tf.zeros((1, 320, 320, 3))))).get_concrete_function()
    for seed, weights in enumerate(model.variables):
        weights.assign_add(0.1 * np.random.default_rng(seed).standard_normal(weights.shape, np.float32))


def export(name, folder):
    pipeline = text_format.Parse(f"model {{ {DETECTORS[name]} }}", pipeline_pb2.TrainEvalPipelineConfig())
    model = model_builder.build(pipeline.model, is_training=False)
    make_variables(model)
    with tempfile.TemporaryDirectory() as checkpoints:
        tf.train.CheckpointManager(tf.train.Checkpoint(model=model), checkpoints, 1).save()
        # Keras would also trace each layer by itself, which takes minutes and leaves the signature as it is.
        with tf_keras.src.saving.legacy.saved_model.utils.keras_option_scope(save_traces=False):
            exporter_lib_v2.export_inference_graph("image_tensor", pipeline, checkpoints, folder)


if __name__ == "__main__":
    export(*sys.argv[1:])
