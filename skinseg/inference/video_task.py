"""The task for one video of a batch: a numbered file for each frame, or an MP4 for an output type that is JPEG."""

import os
import re
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from skinseg.inference.frame_pipeline import FrameResult, PipelineOptions, get_frame_thread_count, run_frame_pipeline
from skinseg.inference.output_writer import OutputWriter, report_retained_outputs
from skinseg.inference.request import OUTPUT_TYPES, BatchRequest
from skinseg.inference.table_formats import create_record
from skinseg.inference.tasks import Record, RecordSink, Task, TaskResult, get_colour_warnings, join_suffix
from skinseg.io.filesystem import check_not_in_use, remove_stale_temp_files
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads, map_live_stream
from skinseg.reporter import Reporter

if TYPE_CHECKING:
    from skinseg.io.video.writer import EncoderFrame

_MAX_WARNINGS = 5


def process_video(
    task: Task, model: Model, request: BatchRequest, jobs: int, sink: RecordSink, reporter: Reporter
) -> TaskResult:
    """Write the stale outputs of `task` with `model` and `request` on up to `jobs` threads, and return the result.

    Frame records go to `sink` if a table needs them, and progress to `reporter`. Raises SkinsegError if the video
    cannot be read or an output cannot be written.
    """
    source, to_directory = task.source, bool(request.output_types) and not task.is_file
    digest = task.digest or source.compute_digest()
    job = _VideoJob(task, OutputWriter(source, digest, model, request), model, request)
    existing_paths = _list_outputs(job.directory) if to_directory else {}
    # Found before processing, since frames past the end of this video and other output types are not overwritten.
    conflicting_paths = job.output_writer.find_conflicting_outputs(existing_paths)
    frame_count, needs_processing = 0, task.needs_records or bool(job.pending_videos)
    if request.output_types or needs_processing:
        with report_retained_outputs([*job.pending_videos, *existing_paths]):
            frame_count = source.count_frames(request.max_megapixels)
        # Every frame is checked, so that a protected file stops the task before it starts.
        pending_frame_count = sum(bool(job.find_pending_frames(index)) for index in range(frame_count))
        needs_processing |= bool(pending_frame_count or source.stream)
    if needs_processing:
        if task.digest and not source.stream:
            task.verify_digest(source.compute_digest())
        job.process_frames(frame_count, get_frame_thread_count(jobs), sink, reporter)
    if to_directory:
        previous_outputs = (
            entry for base_path in task.previous_base_paths for entry in _list_outputs(base_path).items()
        )
        job.output_writer.remove_obsolete_outputs(
            job.output_writer.find_conflicting_outputs({path: existing_paths[path] for path in conflicting_paths}),
            {path: output_type for path, output_type in previous_outputs if output_type in request.output_types},
        )
        remove_stale_temp_files(job.directory)
    return TaskResult("segmented" if needs_processing else "up to date", list(job.warnings), digest)


class _VideoJob:
    """The pending outputs and the warnings of the video of `task`."""

    def __init__(self, task: Task, output_writer: OutputWriter, model: Model, request: BatchRequest) -> None:
        self.task, self.output_writer, self.model, self.request = task, output_writer, model, request
        self.directory = join_suffix(task.base_path, "")
        self.frame_types = [name for name in request.output_types if not OUTPUT_TYPES[name].is_lossy]
        videos = {task.get_output_path(name): name for name in request.output_types if OUTPUT_TYPES[name].is_lossy}
        self.pending_videos = output_writer.find_pending_outputs(videos)
        self.warnings: dict[str, None] = {}

    def find_pending_frames(self, index: int) -> dict[str, str]:
        """Return the path and type of each output of the frame at `index` that is not up to date."""
        paths = {
            os.path.join(self.directory, f"{index:06d}{OUTPUT_TYPES[name].suffix}"): name for name in self.frame_types
        }
        return self.output_writer.find_pending_outputs(paths)

    def process_frames(self, frame_count: int, jobs: int, sink: RecordSink, reporter: Reporter) -> None:
        """Segment and write every frame on `jobs` threads. `frame_count` is 0 if it is unknown."""
        source, request, has_frames = self.task.source, self.request, False
        pipeline_options = PipelineOptions(
            needs_masks=bool(request.output_types or request.stats_path or request.coco_path),
            smooth=request.smooth,
            track_faces=bool(request.faces_path),
        )
        # If only keyframes are scored, the prefetch must reach the next one while the frames before it are tracked.
        score_map = partial(map_in_threads, jobs=jobs, prefetch=1 if pipeline_options.needs_masks else 1 + 8 // jobs)
        render_map = partial(map_in_threads, jobs=jobs, prefetch=2)
        if source.stream:
            score_map = render_map = partial(map_live_stream, jobs=jobs)
        for path in filter(os.path.isfile, self.pending_videos):
            check_not_in_use(path)
        frame_results = run_frame_pipeline(
            source.read_frames(request.max_megapixels), self.model, request.options, pipeline_options, score_map
        )
        with ExitStack() as stack, closing(render_map(self._render_frame, frame_results)) as rendered:
            writers = [
                stack.enter_context(self.output_writer.open_video(*entry)) for entry in self.pending_videos.items()
            ]
            try:
                for frame_result, images, record in reporter.track_progress(rendered, frame_count, source.name):
                    for write_frame, image in zip(writers, images, strict=True):
                        write_frame(image, frame_result.frame)
                    has_frames = True
                    if record:
                        sink(record)
                    self._collect_warnings(frame_result, frame_count)
            except BaseException:
                if source.stream and has_frames:
                    stack.close()  # A stream cannot be read again, so its partial outputs are published.
                raise

    def _render_frame(self, frame_result: FrameResult) -> tuple[FrameResult, list["EncoderFrame"], Record | None]:
        frame, colours, result, faces = frame_result
        images = []
        if result:
            self.output_writer.write_images(self.find_pending_frames(frame.number), result, faces)
            for output_type in self.pending_videos.values():
                from skinseg.io.video.writer import EncoderFrame

                images.append(EncoderFrame(OUTPUT_TYPES[output_type].render(result, faces)))
        record = create_record(frame, colours, result, faces, self.request) if self.task.needs_records else None
        return frame_result, images, record

    def _collect_warnings(self, frame_result: FrameResult, frame_count: int) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings |= dict.fromkeys(frame_result.frame.warnings)
        # The first frame is not used for this check, since videos often start with a black frame.
        if frame_result.frame.number == (frame_count // 2 if frame_count else 10):
            self.warnings |= dict.fromkeys(get_colour_warnings(self.task.source.path, frame_result.colours, self.model))


def _list_outputs(directory: str) -> dict[str, str]:
    """Return the path and output type of each file in `directory` that has the name of a video's output."""
    types = {f"{name}.mp4" if output.is_lossy else output.suffix: name for name, output in OUTPUT_TYPES.items()}
    with suppress(FileNotFoundError, NotADirectoryError):
        suffixes = {name: re.sub(r"^\d{6,}", "", name) for name in sorted(os.listdir(directory))}
        return {os.path.join(directory, name): types[suffix] for name, suffix in suffixes.items() if suffix in types}
    return {}
