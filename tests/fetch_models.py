"""Download the models that the tests load by name. `conftest.py` runs it once for each session."""

from huggingface_hub import hf_hub_download

VIT_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
MODEL_FILES = {
    "facebook/dinov2-small": VIT_FILES,
    "google/vit-base-patch16-224": VIT_FILES,
    "timm/resnet18.a1_in1k": ("config.json", "model.safetensors"),
}

if __name__ == "__main__":
    for name, filenames in MODEL_FILES.items():
        for filename in filenames:
            hf_hub_download(name, filename)
