"""Fit MediaPipe's face mesh to the detected faces of the images that standard input names, one on each line.

MediaPipe pins old libraries, so this file runs in its own environment and imports nothing from the project.
Usage: face_mesh.py RUN_DIRECTORY
"""

import json
import sys
from pathlib import Path
from typing import Any

import cv2
import mediapipe
import numpy as np

_MIN_FACE_WIDTH = 32
_MIN_SCORE = 0.6
_CROP_SIZE = 256
_IRIS_INDICES = [468, 473]


def fit_mesh(model: Any, image: Any, face: dict[str, Any]) -> list[list[float]] | None:
    """Return the mesh's points in image pixels, or None if the face is too small or the fit is wrong."""
    x, y, width, height = face["box"]
    if width < _MIN_FACE_WIDTH or face["score"] <= _MIN_SCORE:
        return None
    centre = np.array([x + width / 2, y + height / 2])
    to_crop = cv2.getRotationMatrix2D(tuple(centre), 0, _CROP_SIZE / (1.9 * max(width, height)))
    to_crop[:, 2] += _CROP_SIZE / 2 - centre
    meshes = model.process(cv2.warpAffine(image, to_crop, (_CROP_SIZE,) * 2)[..., ::-1].copy()).multi_face_landmarks
    if not meshes:
        return None
    points = np.array([(point.x * _CROP_SIZE - 0.5, point.y * _CROP_SIZE - 0.5, 1) for point in meshes[0].landmark])
    points = points @ cv2.invertAffineTransform(to_crop).T
    # If the two models disagree on the eyes, the mesh is misaligned or lies on a neighbouring face.
    eye_error = np.linalg.norm(points[_IRIS_INDICES] - np.reshape(face["eyes"], (2, 2)), axis=1).max()
    return points.round(2).tolist() if eye_error < 0.13 * height else None


def main(run_directory: Path) -> None:
    """Fit face meshes to the images of `run_directory` that stdin names."""
    model = mediapipe.solutions.face_mesh.FaceMesh(static_image_mode=True, refine_landmarks=True)
    for name in sys.stdin.read().split():
        image = cv2.imdecode(np.fromfile(run_directory / f"images/{name}.webp", np.uint8), cv2.IMREAD_COLOR)
        faces = json.loads((run_directory / f"faces/{name}.json").read_text())
        output_path = run_directory / f"meshes/{name}.json"
        output_path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = output_path.with_suffix(".partial")
        partial_path.write_text(json.dumps([face | {"mesh": fit_mesh(model, image, face)} for face in faces]))
        partial_path.replace(output_path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
