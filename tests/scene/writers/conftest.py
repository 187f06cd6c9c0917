import pytest

from sarcfar import scene
from tests.scene import synthetic
from tests.scene.ais.test_matching import TIME, make_report_rows, write_ais


@pytest.fixture
def run_job(tmp_path):
    """``run_job(*outputs)`` searches a scene with one matched ship, two dark ships and an unseen AIS ship."""
    raster = synthetic.write_raster(
        tmp_path / "=<b>&'sea.tif", synthetic.simulate_sea_counts(), **synthetic.UTM
    )
    matched, unseen = (
        synthetic.utm_pixel_to_lonlat(synthetic.SHIPS[0].row, synthetic.SHIPS[0].col),
        synthetic.utm_pixel_to_lonlat(250, 60),
    )
    ais = write_ais(tmp_path / "ais.csv", make_report_rows(7, matched), make_report_rows(8, unseen))
    ais.write_text(ais.read_text().replace("=SHIP 7", "=</script><img src=x onerror=alert(1)>\x07"))
    return lambda *outputs: scene.detect_scene(raster, outputs=outputs, ais=[ais], time=TIME, land="none")
