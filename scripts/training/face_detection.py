"""Face boxes for the training images, from YuNet."""

import json
import threading

import cv2
import numpy as np

from scripts.training.config import Run
from scripts.training.images import ImageRecord, list_images, read_cached_image, write_missing_files

# Low-confidence boxes are kept too: the features of those faces are labelled unknown.
_MIN_SCORE = 0.4
# YuNet misses faces over about 300 pixels, so it also runs on a thumbnail.
_LONG_SIDES = (640, 224)
_MAX_OVERLAP = 0.3


def detect_faces(run: Run) -> None:
    """Write a JSON list per image of `run`. A face has `box` (x, y, width, height), `eyes` (x, y, x, y) and `score`."""
    model_path = str(run.data_directory / "yunet/yunet_n_640_640.onnx")
    thread_state = threading.local()

    def encode_faces(record: ImageRecord) -> bytes:
        if not hasattr(thread_state, "detector"):
            thread_state.detector = cv2.FaceDetectorYN.create(model_path, "", (320, 320), _MIN_SCORE)
        image, rows = read_cached_image(run, record.name)[..., ::-1], []
        for long_side in _LONG_SIDES:
            scale = min(long_side / max(image.shape[:2]), 1)
            resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            thread_state.detector.setInputSize(resized.shape[1::-1])
            if (detections := thread_state.detector.detect(resized)[1]) is not None:
                rows += np.column_stack([detections[:, :8] / scale, detections[:, 14]]).astype(float).round(2).tolist()
        indices = cv2.dnn.NMSBoxes([row[:4] for row in rows], [row[8] for row in rows], 0, _MAX_OVERLAP)
        faces = [{"box": rows[index][:4], "eyes": rows[index][4:8], "score": rows[index][8]} for index in indices]
        return json.dumps(faces).encode()

    write_missing_files(run, "faces", ".json", list_images(run), encode_faces)
