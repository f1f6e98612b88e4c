"""The files of a run, including training checkpoints, and the lock that admits one process at a time."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.io.artifacts import Artifact, read_json, write_artifact
from skinseg.io.filesystem import report_write_errors
from skinseg.io.overwrite import OutputGuard

STAGE_FILES = {
    "split": "split.json",
    "train": "trained.npz",
    "tune": "tuned.npz",
    "evaluate": "evaluation.json",
    "report": "report/report.json",
}
STAGES = list(STAGE_FILES)


class RunDirectory:
    """A context manager that holds the lock. `config_name` is the config and its overrides, as on the command line."""

    def __init__(self, directory: Path, config_name: str, overwrite: bool) -> None:
        self._directory, self._config_name, self.overwrite = directory, config_name, overwrite
        self._lock = FileLock(directory / ".skinseg.lock", timeout=0)
        self._is_new = False

    def __enter__(self) -> None:
        # A new directory is created and locked at the first write, so that invalid input creates nothing.
        self._is_new = not self._directory.is_dir()
        if not self._is_new and os.access(self._directory, os.W_OK):
            self.acquire_lock()

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def acquire_lock(self) -> None:
        """Lock the directory. Raise SkinsegError if another run holds the lock, or has created it since the start."""
        with report_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                self._lock.acquire()
        if not self._lock.is_locked or (self._is_new and self.has_file("split")):
            raise SkinsegError(
                f"{self._directory} is in use by another run; wait for it to end, or set another run_dir"
            )
        self._is_new = False

    def get_path(self, stage: str) -> Path:
        return self._directory / STAGE_FILES[stage]

    def has_file(self, stage: str) -> bool:
        return self.get_path(stage).exists() and self.get_path(stage).stat().st_size > 0

    def get_command(self, stage: str) -> str:
        return f"skinseg {stage} {self._config_name}"

    def open_artifact(self, stage: str) -> Artifact:
        return Artifact(self.get_path(stage), f"rerun: {self.get_command(stage)} --overwrite")

    def read_record(self, stage: str) -> dict[str, Any]:
        """Return the JSON content of the file of `stage`."""
        if self.get_path(stage).suffix == ".npz":
            return self.open_artifact(stage).meta
        hint = "correct it there" if stage == "split" else f"rerun: {self.get_command(stage)} --overwrite"
        return read_json(self.get_path(stage), hint)

    def get_guard(self, stage: str) -> OutputGuard:
        """The stamp has no room for a dataset's digests, so its input is constant and the record lists them."""
        hint = f"move it, or replace it with: {self.get_command(stage)} --overwrite"
        return OutputGuard(stage, [repr([f"run {stage}"])], overwrite=self.overwrite, hint=hint)

    def is_generated(self, stage: str) -> bool:
        """Return whether the file of `stage` exists as skinseg wrote it."""
        return self.get_guard(stage).is_replaceable(self.get_path(stage))


class CheckpointFile(NamedTuple):
    """`key` identifies the data and settings, so that another training never resumes from this one."""

    path: Path
    key: str
    overwrite: bool = False

    def load(self) -> dict[str, Array]:
        if not self.path.exists():
            return {}
        artifact = Artifact(self.path, "delete it to train from the start")
        return artifact.read_arrays() if artifact.meta.get("key") == self.key else {}

    def save(self, arrays: Mapping[str, Array]) -> None:
        owner = OutputGuard("checkpoint", [repr(["checkpoint"])], overwrite=self.overwrite)
        write_artifact(self.path, {"stage": "checkpoint", "key": self.key}, arrays, compression_level=0, guard=owner)
