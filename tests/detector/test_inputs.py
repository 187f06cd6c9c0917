"""From pixels to network input: scaling, resizing, degrading, and the mask."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

import sarcfar
from oeyolo._predict.detector import Detector
from oeyolo._preprocessing import exportable, levels, resample
from oeyolo._preprocessing.network_input import compute_target_size, preprocess_uniform_batch
from oeyolo._spec import Architecture, Scaling, Spec
from sarcfar import simulate


def resize_bilinear(image, shape):
    return F.interpolate(torch.as_tensor(image)[None, None].float(), shape, mode="bilinear")[0, 0].numpy()


def stack_on_canvas(images):
    canvas = torch.full((len(images), 70, 70), torch.nan)
    for plane, image in zip(canvas, images, strict=True):
        plane[: image.shape[0], : image.shape[1]] = torch.from_numpy(image)
    return canvas, torch.tensor([image.shape for image in images])


def test_resize_averages_by_area_and_enlarges_bilinearly():
    rng = np.random.default_rng(0)
    large, small = rng.uniform(0, 255, (70, 45)), rng.uniform(0, 255, (9, 13))
    resized = resample.resize_images(
        *stack_on_canvas([large, small]), torch.tensor([[32, 21], [22, 32]]), (32, 32), 70 / 32
    )
    by_area = large.repeat(32, 0).repeat(21, 1).reshape(32, 70, 21, 45).mean((1, 3))
    np.testing.assert_allclose(resized[0, :, :21], by_area, atol=0.01)
    np.testing.assert_allclose(resized[1, :22], resize_bilinear(small, (22, 32)), atol=0.01)


@pytest.mark.parametrize("resolution", resample.RESOLUTIONS)
def test_degrade_blurs_shrinks_and_enlarges(resolution):
    image = np.random.default_rng(0).uniform(0, 255, (64, 50))
    small = tuple(round(n * resolution / 256) for n in image.shape)
    sigmas = [np.sqrt((n / m) ** 2 - 1) / 2 for n, m in zip(image.shape, small, strict=True)]
    blurred = ndimage.gaussian_filter(image, sigmas, mode="nearest", radius=5)
    actual = resample.degrade_images(*stack_on_canvas([image]), torch.tensor([resolution / 256]))[0, :64, :50]
    np.testing.assert_allclose(
        actual, resize_bilinear(resize_bilinear(blurred, small), image.shape), atol=0.01
    )


def test_the_mask_is_mcfar_of_the_unpadded_image_and_padding_has_the_fill_level():
    image = simulate.picture((70, 90), 3).image
    spec = Spec(Architecture.from_name("oeyolo"), ("ship",), 96, True, 96)
    x = Detector(None, spec, torch.device("cpu")).preprocess_images([image], [image.shape])[0].numpy()
    assert x.shape == (4, 96, 96)
    np.testing.assert_allclose(
        x[:3] * 255, [np.pad(image, ((0, 26), (0, 6)), constant_values=114)] * 3, atol=1e-4
    )
    np.testing.assert_array_equal(x[3], np.pad(sarcfar.mcfar(image), ((0, 26), (0, 6))))
    assert x[3].any()


@pytest.mark.parametrize("size", [(70, 90), (35, 64)])
def test_each_of_several_bands_is_prepared_as_it_would_be_alone(size):
    images = np.array(
        [[simulate.picture((70, 90), 2, seed=2 * n + k).image for k in (0, 1)] for n in range(3)]
    )
    joint, single = (
        Detector(
            None,
            Spec(Architecture.from_name("oeyolo-n", bands=n), ("ship",), 96, True, 96),
            torch.device("cpu"),
        )
        for n in (2, 1)
    )
    together = joint.preprocess_images(images, [size] * 3, 0.5)
    for band in (0, 1):
        assert torch.equal(together[:, band::2], single.preprocess_images(images[:, band], [size] * 3, 0.5))


def test_deep_pixels_keep_their_depth_and_no_data():
    pixels = np.array([[0, 1, 2, 3], [1000, 1001, 40_000, 65_535]], np.uint16)
    result = levels.to_levels(pixels, Scaling("amplitude", 50_000))
    np.testing.assert_allclose(result, np.minimum(pixels / 50_000, 1) * 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("scale", "convert"), [("intensity", np.square), ("db", lambda x: 20 * np.log10(x) - 30)]
)
def test_every_scale_gives_the_same_levels(scale, convert):
    amplitude = np.sqrt(simulate.sea((200, 200), 1).image)
    amplitude[:9] = np.nan
    expected = levels.to_levels(amplitude, levels.fit_scaling(amplitude, "amplitude"))
    pixels = convert(amplitude)
    np.testing.assert_allclose(
        levels.to_levels(pixels, levels.fit_scaling(pixels, scale)), expected, rtol=1e-4
    )
    assert not expected[:9].any()
    assert np.median(expected[9:]) == pytest.approx(25.5, rel=0.01)


@pytest.mark.parametrize("size", [(70, 90), (35, 64), (100, 128)])
@pytest.mark.parametrize("ratio", [1.0, 0.5])
def test_a_uniform_batch_is_preprocessed_as_a_canvas_is(size, ratio):
    images = np.array([[simulate.picture((70, 90), 2, seed=seed).image] for seed in range(2)])
    spec = Spec(Architecture.from_name("oeyolo"), ("ship",), 96, True, 96)
    expected = Detector(None, spec, torch.device("cpu")).preprocess_images(images, [size] * 2, ratio)
    actual, sizes = preprocess_uniform_batch(torch.from_numpy(images), size, ratio, spec, torch.float32)
    assert torch.equal(actual, expected)
    assert sizes.tolist() == [list(size)] * 2


@pytest.mark.parametrize("scale", [None, "amplitude", "intensity", "db"])
@pytest.mark.parametrize(("model", "native"), [("oeyolo-n", True), ("oeyolo", False)])
def test_the_onnx_preprocessing_equals_the_definition(scale, model, native):
    pixels, scalings = simulate.picture((70, 90), 2).image, ()
    if scale:
        amplitude = np.where(np.arange(90) < 8, np.nan, pixels + 0.3).astype(np.float32)
        pixels = {"amplitude": amplitude, "intensity": amplitude**2, "db": 20 * np.log10(amplitude)}[scale]
        scalings = (Scaling(scale, 200),)
    spec = Spec(Architecture.from_name(model), ("ship",), 64, native, 90, scalings)
    size = compute_target_size(pixels.shape, None if native else spec.imgsz)
    defined_levels = levels.bands_to_levels(pixels, scalings)
    expected = Detector(None, spec, torch.device("cpu")).preprocess_images([defined_levels], [size])
    actual = exportable.levels_to_input(exportable.pixels_to_levels(torch.from_numpy(pixels), spec), spec)
    # A resized 8-bit level of exactly a half may round either way.
    differs = ~torch.isclose(actual, expected, atol=1e-4)
    assert differs.float().mean() <= (0 if native or scale else 0.002)
    assert expected[:, -1].any()
