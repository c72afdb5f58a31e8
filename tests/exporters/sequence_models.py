"""Exports trained networks whose lengths are free. As a script, NAME FILE writes one."""

import sys

import torch
import transformers


class DecoderStep(torch.nn.Module):
    """From new tokens and each layer's keys and values, to the last token's logits and the longer keys and values."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.network(
            ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_decoder(network, path):
    config = network.config
    caches = [f"{kind}{layer}" for layer in range(config.num_hidden_layers) for kind in ("keys", "values")]
    heads = config.num_attention_heads
    past = [torch.zeros(2, heads, 5, config.hidden_size // heads) for _ in caches]
    ids = torch.ones(2, 3, dtype=torch.int64)
    free = {"ids": {1: "length"}, "mask": {1: "total"}, "positions": {1: "length"}, "logits": {}}
    free |= {f"past_{cache}": {2: "past"} for cache in caches} | {cache: {2: "total"} for cache in caches}
    torch.onnx.export(
        DecoderStep(network).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids.clone(), *past),
        str(path),
        input_names=["ids", "mask", "positions", *(f"past_{cache}" for cache in caches)],
        output_names=["logits", *caches],
        dynamic_axes={tensor: {0: "batch"} | axes for tensor, axes in free.items()},
        dynamo=False,
        opset_version=17,
    )


def export_speech(network, path):
    torch.onnx.export(
        network.eval(),
        (torch.zeros(2, 16000),),
        str(path),
        input_names=["audio"],
        output_names=["logits"],
        dynamic_axes={"audio": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}},
        dynamo=False,
        opset_version=17,
    )


def export(name, path):
    is_speech = "wav2vec2" in name
    kind = transformers.AutoModelForCTC if is_speech else transformers.AutoModelForCausalLM
    with torch.no_grad():
        (export_speech if is_speech else export_decoder)(kind.from_pretrained(name, attn_implementation="eager"), path)


if __name__ == "__main__":
    export(*sys.argv[1:])
