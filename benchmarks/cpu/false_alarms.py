"""Count false alarms on simulated clutter and on real sea, for the plot and tables in docs/detectors.md.

Usage: python -m benchmarks.cpu.false_alarms [DATA_DIRECTORY [DSSDD_DIRECTORY]]

The directory has ls_ssdd/, opensarship/ and formats/uniform_grd_patch.tiff, and DSSDD_DIRECTORY has that
data set in YOLO layout. Without them, the tables of real data stay as they are.
"""

import csv
import sys
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import fft, ndimage

import sarcfar
from benchmarks import report
from sarcfar import simulate

PAGE = report.ROOT / "docs" / "detectors.md"
RATES = [1e-2, 1e-3, 1e-4, 1e-5]
SCENES, MAPS, PROFILES = (24, 1000, 1000), (384, 256, 256), (24_576, 1024)


def measure_rate_ratio(power, pfa, **settings):
    """The counted rate over the design rate."""
    valid = settings.get("valid", np.True_)
    return sarcfar.cfar(power, scale="intensity", pfa=pfa, **settings).mean() / valid.mean() / pfa


def generate_noise(correlation, shape, axis_count):
    """Power with 1, 4 and 10 looks, correlated along the last `spanned` axes as `kind` says."""
    if correlation in ("independent", "resampled"):
        for looks in (1, 4, 10):
            yield looks, simulate.clutter(shape, looks=looks, correlated=correlation == "resampled")
        return
    taper = {"Hann": np.hanning, "Hamming": np.hamming}[correlation](shape[-1]).astype("float32")
    taper = np.outer(taper, taper) if axis_count == 2 else taper
    rng, power = np.random.default_rng(0), np.zeros(shape, "float32")
    for looks in range(1, 11):
        for part in np.array_split(power, 96):
            samples = rng.standard_normal((*part.shape, 2), "float32").view("complex64")[..., 0]
            part += abs(fft.fftn(samples * taper, axes=range(-axis_count, 0))) ** 2
        if looks in (1, 4, 10):
            yield looks, power


def tabulate_defaults():
    windows = {"20, 10": {}, "2, 4": {"guard": 2, "train": 4}}
    rows = []
    for correlation in ("independent", "resampled", "Hann", "Hamming"):
        for (looks, maps), (_, profiles) in zip(
            generate_noise(correlation, MAPS, 2), generate_noise(correlation, PROFILES, 1), strict=True
        ):
            cells = [
                " / ".join(
                    f"{measure_rate_ratio(power, pfa, axes=axes, **window):.2f}" for pfa in (1e-3, 1e-5)
                )
                for power, axes in ((maps, (1, 2)), (profiles, 1))
                for window in windows.values()
            ]
            rows.append([f"{correlation}, {looks} look{'s' * (looks > 1)}", *cells])
    return report.format_markdown_table(
        [f"{data}; {window}" for data in ("256²", "1,024") for window in windows], rows
    )


def generate_distribution_cases():
    """Each detector's name, its settings, and clutter of its own distribution."""
    rng, single_look, multi_look = (
        np.random.default_rng(0),
        simulate.clutter(SCENES),
        simulate.clutter(SCENES, looks=4.4),
    )
    for method in ("ca", "go", "so", "os"):
        yield f"{method.upper()}, 4.4 looks", {"method": method}, multi_look
    normal = rng.standard_normal(SCENES, "float32")
    yield "Gaussian", {"clutter": "gaussian"}, 100 + 5 * normal
    yield "log-normal", {"clutter": "lognormal"}, np.exp(1.5 * normal)
    yield "Weibull, shape 0.5", {"clutter": "weibull"}, single_look**2
    for shape, speckle, looks in ((2, single_look, "1 look"), (8, multi_look, "4.4 looks")):
        texture = simulate.clutter(SCENES, looks=shape, seed=1)
        yield f"K, shape {shape}, {looks}", {"clutter": "k"}, speckle * texture
        yield f"G0, shape {shape}, {looks}", {"clutter": "g0"}, speckle / texture
    yield "CA in that G0 clutter: the wrong law", {}, speckle / texture


def tabulate_distributions():
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    axes.loglog(RATES, RATES, color="black", linewidth=0.8)
    rows, half_mask = [], np.random.default_rng(1).random(SCENES[1:]) < 0.5
    for (name, settings, power), marker in zip(generate_distribution_cases(), "osD^v<>ph8dx", strict=True):
        ratios = [measure_rate_ratio(power, pfa, **settings) for pfa in RATES]
        axes.loglog(RATES, np.multiply(ratios, RATES), marker, fillstyle="none", label=name)
        rows.append(
            [
                name,
                *(
                    f"{value:.2f}"
                    for value in [*ratios, measure_rate_ratio(power, 1e-4, valid=half_mask, **settings)]
                ),
            ]
        )
    axes.set(
        xlabel="design rate (pfa)", ylabel="measured rate", title="False alarms counted in 24 Mpx of clutter"
    )
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(report.ROOT / "docs" / "images" / "false-alarms.png", dpi=90)
    return report.format_markdown_table([*(f"{pfa:.0e}" for pfa in RATES), "1e-04, half masked"], rows)


def resample_speckle(method, angle, looks=4.4, side=2000):
    """Return speckle after GDAL's reprojection onto a grid that is rotated by `angle` degrees."""
    from affine import Affine
    from rasterio.warp import Resampling, reproject

    source, result = simulate.clutter((side * 3 // 2,) * 2, looks=looks), np.zeros((side, side), "float32")
    reproject(
        source,
        result,
        src_transform=Affine(1, 0, -len(source) / 2, 0, -1, len(source) / 2),
        dst_transform=Affine.rotation(angle) @ Affine(1, 0, -side / 2, 0, -1, side / 2),
        src_crs="EPSG:32626",
        dst_crs="EPSG:32626",
        resampling=Resampling[method],
        XSCALE=1,
        YSCALE=1,
    )
    return result


def generate_tail_cases(shape=(2000, 2000)):
    """Yield a name and power, for clutter whose tail the looks alone do not determine, and ideal speckle."""
    speckle = simulate.clutter(shape, looks=4.4)
    yield "ideal speckle", speckle
    for method, angles in (("nearest", [30]), ("bilinear", [0.5, 12, 45]), ("cubic", [1, 12])):
        for angle in angles:
            yield f"{method} resampling at {angle}°", resample_speckle(method, angle)
    yield "bilinear resampling at 12°, 1 look", resample_speckle("bilinear", 12, looks=1)
    yield "30% of the mean subtracted as noise", speckle - np.float32(0.3)
    yield "1-look power taken for amplitude", simulate.clutter(shape) ** 2
    yield "K clutter, shape 8", simulate.clutter(shape, looks=4.4, texture=8)


def format_rate_ratios(images, scale, rates, is_counted=np.True_):
    """Return the counted over the design rate: with no tail fit, by default, and with a pooled model."""
    model = sarcfar.estimate_clutter(images, scale=scale)
    cell_count = np.count_nonzero((images != 0) & is_counted)

    def measure_ratio(pfa, looks):
        return (sarcfar.cfar(images, scale=scale, pfa=pfa, looks=looks) & is_counted).sum() / cell_count / pfa

    return [
        " / ".join(f"{measure_ratio(pfa, looks):.2f}" for pfa in rates)
        for looks in (model._replace(tail_quantiles=None), "auto", model)
    ]


TAIL_COLUMNS = ["gamma tail", "defaults", "`estimate_clutter`"]


def tabulate_tails():
    rows = [[name, *format_rate_ratios(power, "power", RATES[1:])] for name, power in generate_tail_cases()]
    return report.format_markdown_table(TAIL_COLUMNS, rows)


def tabulate_dssdd(directory, margin=30):
    """Count false alarms in DSSDD's test chips, farther than `margin` pixels from any labelled ship.

    The second pair of rows also excludes that margin around cells 15 dB above their chip's median, which are
    land and unlabelled boats.
    """
    chips, sea_masks = [], []
    for path in sorted((directory / "images" / "test").glob("*.tif")):
        bands = read_bands(path)
        is_ship, side = np.zeros(bands.shape[1:], bool), bands.shape[-1]
        for box in np.loadtxt(directory / "labels" / "test" / f"{path.stem}.txt", ndmin=2)[:, 1:5] * side:
            left, top, right, bottom = np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2].clip(0).astype(int)
            is_ship[top : bottom + 1, left : right + 1] = True
        chips.append(bands[:2])
        sea_masks.append(~ndimage.maximum_filter(is_ship, 2 * margin + 1))
    chips, is_sea = np.stack(chips), np.stack(sea_masks)
    is_bright = (chips > 10**1.5 * np.median(chips, axis=(2, 3), keepdims=True)).any(axis=1)
    is_open_sea = is_sea & ~ndimage.maximum_filter(is_bright, 2 * margin + 1, axes=(1, 2))
    rows = [
        [f"{name}, {area}", *format_rate_ratios(chips[:, band], "power", RATES[1:], is_counted)]
        for area, is_counted in (("no labelled ship", is_sea), ("no bright cell", is_open_sea))
        for band, name in enumerate(("VV", "VH"))
    ]
    return report.format_markdown_table(TAIL_COLUMNS, rows)


def read_bands(path):
    import rasterio

    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
        return file.read()


def tabulate_real_sea(directory):
    paths = [directory / "ls_ssdd" / "JPEGImages_sub" / f"01_1_{index}.jpg" for index in range(1, 11)]
    chips = np.stack([Image.open(path).convert("L") for path in paths])
    patch = read_bands(directory / "formats" / "uniform_grd_patch.tiff")
    other_settings = [{"method": method} for method in ("go", "so", "os")]
    other_settings += [
        {"clutter": distribution} for distribution in ("k", "g0", "weibull", "lognormal", "gaussian")
    ]
    rows = []
    for name, images, choices in (
        ("GRD patch", patch, [{}, {"looks": 1}]),
        ("LS-SSDD", chips, [{}, {"looks": 1}, *other_settings]),
    ):
        for settings in choices:
            alarms = [sarcfar.cfar(images, scale="amplitude", pfa=pfa, **settings).sum() for pfa in RATES]
            description = ", ".join(f"`{key}={value!r}`" for key, value in settings.items()).replace("'", '"')
            rates = np.divide(alarms, np.count_nonzero(images))
            rows.append(
                [f"{name}, {description or 'defaults'}", *(f"{rate:.1e}" if rate else "0" for rate in rates)]
            )
    return report.format_markdown_table([f"pfa {pfa:.0e}" for pfa in RATES], rows)


def tabulate_polarizations(directory, pfa=1e-5, looks=4):
    """Ships found in OpenSARShip's chips under noise, and the rate of false alarms around them."""
    with (directory / "opensarship" / "ships.csv").open() as file:
        chips = [
            (read_bands(directory / "opensarship" / "chips" / row["chip"]), row)
            for row in csv.DictReader(file)
        ]
    chips = [(bands.astype(float) ** 2, row) for bands, row in chips if len(bands) == 2]
    rng, rows = np.random.default_rng(0), []
    for noise_db in (15, 20, 25, 30, 35):
        hit_counts, alarms, sea_pixels, trials = np.zeros(4), np.zeros(4), 0, 0
        for power, row in chips * 10:
            level = np.median(power, axis=(1, 2), keepdims=True) * 10 ** (noise_db / 10)
            noisy = rng.noncentral_chisquare(2 * looks, 2 * looks * power / level) * level
            single, halved = (sarcfar.cfar(noisy, scale="power", pfa=rate) for rate in (pfa, pfa / 2))
            masks = np.stack(
                [*single, halved.any(axis=0), sarcfar.cfar(noisy, scale="power", pfa=pfa, channel_axis=0)]
            )
            row_index, col_index = np.ogrid[: power.shape[1], : power.shape[2]]
            distance = np.hypot(row_index - power.shape[1] / 2, col_index - power.shape[2] / 2)
            radius = float(row["publisher_length_m"]) / 20 + 2
            hit_counts += masks[:, distance <= radius].any(axis=1)
            alarms += masks[:, distance > 2 * radius].sum(axis=1)
            sea_pixels, trials = sea_pixels + (distance > 2 * radius).sum(), trials + 1
        cells = [
            f"{ships / trials:.1%} ({count / sea_pixels:.1e})"
            for ships, count in zip(hit_counts, alarms, strict=True)
        ]
        rows.append([f"noise {noise_db} dB over the sea", *cells])
    table = report.format_markdown_table(["VH", "VV", "either, at pfa / 2", "`channel_axis`"], rows)
    return f"{len(chips)} chips, each under 10 draws of noise.\n\n{table}"


if __name__ == "__main__":
    tables = {"defaults": tabulate_defaults(), "laws": tabulate_distributions(), "tails": tabulate_tails()}
    for directory in map(Path, sys.argv[2:3]):
        tables["dssdd"] = tabulate_dssdd(directory)
    for directory in map(Path, sys.argv[1:2]):
        tables |= {"real": tabulate_real_sea(directory), "polarisations": tabulate_polarizations(directory)}
    PAGE.write_text(report.fill_page(PAGE.read_text(), tables))
