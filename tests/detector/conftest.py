import pytest
import torch

pytest.importorskip("safetensors")

from oeyolo.training import train
from tests.detector.simulated import simulate_images, write_yolo


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Several test processes that each spin on every core are many times slower."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def tiny_set(tmp_path_factory):
    splits = {
        "train": simulate_images(8),
        "val": simulate_images(4, seed=100),
        "test": simulate_images(4, seed=200),
    }
    return write_yolo(tmp_path_factory.mktemp("tiny"), splits)


@pytest.fixture
def run_training(tiny_set, tmp_path):
    """``run_training(name, **settings)`` runs a minimal training and returns the run directory."""

    def run_training(name="run", data=tiny_set, **settings):
        defaults = {"imgsz": 64, "epochs": 2, "batch": 4, "device": "cpu"}
        return train(data, tmp_path / name, **defaults | settings).parent

    return run_training
