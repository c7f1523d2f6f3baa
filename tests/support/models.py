import huggingface_hub
import pytest


def fetch_or_skip(name):
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
