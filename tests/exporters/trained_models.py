"""Exports trained networks from Hugging Face. As a script, NAME FILE writes one, with its batch fixed at 1."""

import sys

import torch

DETR_SIZE = (384, 512)
TOKENS = 64


class Outputs(torch.nn.Module):
    """A model of the transformers library as a function from one tensor to some of its outputs."""

    def __init__(self, network, names, **settings):
        super().__init__()
        self.network, self.names, self.settings = network, names, settings

    def forward(self, x):
        result = self.network(x, **self.settings)
        return tuple(result[name] for name in self.names)


def load(name):
    """The network, an input for it, and the names of its outputs."""
    if name.startswith("timm/"):
        import timm

        return timm.create_model(f"hf_hub:{name}", pretrained=True), torch.zeros(1, 3, 224, 224), ["logits"]

    import transformers

    if "detr" in name:
        network = transformers.DetrForObjectDetection.from_pretrained(name, attn_implementation="eager")
        names = ["logits", "pred_boxes"]
        return Outputs(network, names), torch.zeros(1, 3, *DETR_SIZE), names
    network = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokens = torch.ones(1, TOKENS, dtype=torch.int64)
    return Outputs(network, ["logits"], use_cache=False, attention_mask=tokens.clone()), tokens, ["logits"]


def export(name, path):
    network, x, outputs = load(name)
    with torch.no_grad():
        torch.onnx.export(
            network.eval(), (x,), str(path), input_names=["x"], output_names=outputs, dynamo=False, opset_version=17
        )


if __name__ == "__main__":
    export(*sys.argv[1:])
