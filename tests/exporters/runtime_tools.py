"""Models as ONNX Runtime's own tools write them. Each function takes the file or folder to write."""

import subprocess
import sys

from huggingface_hub import hf_hub_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def optimised_minilm(path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(minilm(), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def minilm_in_4_bits(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(minilm(), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def smollm_in_4_bits(folder):
    """With grouped-query attention, and products in float32."""
    options = ["-m", SMOLLM, "-o", folder, "-c", folder / "cache", "-p", "int4", "-e", "cpu"]
    extra = ["--extra_options", "accuracy_level=0", "hf_token=false"]
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options, *extra], check=True)
