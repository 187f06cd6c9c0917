import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sarcfar

torch = pytest.importorskip("torch")

SETTINGS = {"pfa": 0.5, "guard": 2, "train": 3, "scale": "amplitude"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("dtype", "full_scale"),
    [("uint8", 255), ("int8", 127), ("int16", 32767), ("uint16", 65535), ("float16", 1), ("float32", 1)],
)
def test_the_mask_of_the_mean_is_appended(rng, device, channels, dtype, full_scale):
    batch = rng.rayleigh(20, (2, channels, 40, 50)).astype(dtype)
    batch[..., :10] = 0
    valid = rng.random((2, 1, 40, 50)) < 0.98
    result = sarcfar.nn.MCFAR(**SETTINGS)(
        torch.from_numpy(batch).to(device), torch.from_numpy(valid).to(device)
    )
    mask = sarcfar.mcfar(
        batch.mean(1, float), valid=valid[:, 0], nodata=None if batch.itemsize == 1 else 0, **SETTINGS
    )
    assert mask.any()
    assert_array_equal(
        result.cpu().numpy(),
        np.concatenate([batch, (mask[:, None] * full_scale).astype(dtype)], 1),
        strict=True,
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("valid_shape", [(40, 50), (1, 40, 50)])
def test_a_sample_equals_a_batch_of_one(rng, device, channels, valid_shape):
    sample = torch.from_numpy(rng.rayleigh(20, (channels, 40, 50)).astype("uint8")).to(device)
    valid = torch.from_numpy(rng.random(valid_shape) < 0.98).to(device)
    module = sarcfar.nn.MCFAR(**SETTINGS)
    result = module(sample, valid)
    assert result.shape == (channels + 1, 40, 50)
    assert result[-1].any()
    assert torch.equal(result, module(sample[None], valid)[0])


class TransformedDataset(torch.utils.data.Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index])


def test_a_data_set_transform_equals_the_module_on_the_batch(rng):
    # Decoded images are (H, W, C) in memory.
    images = torch.from_numpy(rng.rayleigh(20, (4, 40, 50, 3)).astype("uint8")).permute(0, 3, 1, 2)
    transform = sarcfar.nn.MCFAR(**SETTINGS)
    loader = torch.utils.data.DataLoader(TransformedDataset(images, transform), batch_size=2)
    result = torch.cat(list(loader))
    assert result[:, -1].any()
    assert torch.equal(result, transform(images))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_mask_follows_kornia_augmentations(rng, device):
    augmentation = pytest.importorskip("kornia.augmentation")
    pixels = rng.rayleigh(0.05, (4, 1, 128, 128)).astype("float32")
    pixels[..., 40:48, 36:52] = 1
    augment = augmentation.AugmentationSequential(
        augmentation.RandomHorizontalFlip(p=1), augmentation.RandomRotation((30, 40), p=1)
    )
    # The rotation fills the corners with zeros, which the default `nodata` excludes from the rings.
    pipeline = torch.nn.Sequential(augment, sarcfar.nn.MCFAR(scale="amplitude"))
    batch = torch.from_numpy(pixels).to(device)
    result = pipeline(batch)
    assert (result.shape, result.device) == ((4, 2, 128, 128), batch.device)

    image, mask = result.cpu().numpy().swapaxes(0, 1)
    assert_array_equal(mask, sarcfar.mcfar(image, scale="amplitude"))
    is_ship = image > 0.9
    assert is_ship.sum() > 4 * 80
    assert mask[is_ship].mean() > 0.95
    assert not mask[:, 40:48, 36:52].any()
    assert not mask[image == 0].any()


def test_gradients_pass_through_the_image_channels(device):
    batch = torch.rand(2, 3, 20, 20, device=device, requires_grad=True)
    sarcfar.nn.MCFAR(**SETTINGS)(batch).sum().backward()
    assert (batch.grad == 1).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_memory_format_is_kept(device, dtype, layout):
    batch = torch.ones(2, 3, 20, 30, dtype=dtype, device=device).contiguous(memory_format=layout)
    assert sarcfar.nn.MCFAR(**SETTINGS)(batch).is_contiguous(memory_format=layout)


def test_invalid_settings_and_shapes_raise():
    with pytest.raises(TypeError, match="no setting 'window'"):
        sarcfar.nn.MCFAR(window=3)
    for shape in [(9, 9), (0, 9, 9), (2, 0, 9, 9), (1, 2, 3, 9, 9)]:
        with pytest.raises(ValueError, match=r"\(N, C, H, W\) or \(C, H, W\)"):
            sarcfar.nn.MCFAR()(torch.ones(shape))
    with pytest.raises(ValueError, match="scale"):
        sarcfar.nn.MCFAR()(torch.ones(1, 3, 9, 9))
