"""Ultralytics YOLO11n as a baseline for the prediction benchmark, run in a separate environment.

Each input line holds the arguments of `measure_rate`, and the reply is the rate. The model is untrained,
so it detects no boxes and spends no time on them.
"""

import json
import sys
import time


def measure_rate(predict_files, files, imgsz, batch):
    """Images per second."""
    start_time = time.perf_counter()
    for start in range(0, len(files), batch):
        predict_files(files[start : start + batch], imgsz=imgsz)
    return len(files) / (time.perf_counter() - start_time)


def serve_requests():
    response_stream, sys.stdout = sys.stdout, sys.stderr
    import torch
    from ultralytics import YOLO, settings
    from ultralytics.nn.tasks import DetectionModel

    threads = torch.get_num_threads()
    settings.update(sync=False)
    model = YOLO("yolo11n.yaml")
    model.model = DetectionModel("yolo11n.yaml", nc=1, verbose=False)

    def predict_files(files, imgsz):
        model.predict(files, imgsz=imgsz, batch=len(files), device="cpu", verbose=False)

    for line in sys.stdin:
        torch.set_num_threads(threads)  # it would leave a core idle
        print(measure_rate(predict_files, *json.loads(line)), file=response_stream, flush=True)


if __name__ == "__main__":
    serve_requests()
