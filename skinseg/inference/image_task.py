"""The task for one image of a batch."""

import hashlib

from skinseg.inference.output_writer import OutputWriter, report_retained_outputs
from skinseg.inference.request import OUTPUT_TYPES, STDIO_PATH, BatchRequest
from skinseg.inference.tasks import Task, TaskResult, get_colour_warnings
from skinseg.io.image.encoding import encode_jpeg, encode_png
from skinseg.models.model import Model


def process_image(task: Task, model: Model, request: BatchRequest) -> TaskResult:
    """Write the stale outputs of `task` with `model` and `request`, and return the result with any table record.

    Raises SkinsegError if the image cannot be read or an output cannot be written.
    """
    source, to_stdout = task.source, request.output_path == STDIO_PATH
    output_types = () if to_stdout else request.output_types
    data = None if task.digest else source.read_image_bytes(request.max_megapixels)
    digest = task.digest or hashlib.sha256(data or b"").hexdigest()
    output_writer = OutputWriter(source, digest, model, request)
    pending_paths = output_writer.find_pending_outputs(
        {task.get_output_path(output_type): output_type for output_type in output_types}
    )
    conflicting_paths = (
        output_writer.find_conflicting_outputs(task.get_sibling_paths(output_types)) if output_types else []
    )
    if not (pending_paths or task.needs_records or to_stdout):
        output_writer.remove_obsolete_outputs(conflicting_paths, {})
        return TaskResult("up to date", digest=digest)

    if data is None:
        data = source.read_image_bytes(request.max_megapixels)
        task.verify_digest(hashlib.sha256(data).hexdigest())
    needs_colours = (task.needs_records and bool(request.stats_path or request.faces_path)) or any(
        OUTPUT_TYPES[output_type].needs_colours
        for output_type in (request.output_types if to_stdout else pending_paths.values())
    )
    with report_retained_outputs(pending_paths):
        result, warnings = model.apply_to_file(
            data, request.options, max_megapixels=request.max_megapixels, name=source.path, needs_colours=needs_colours
        )
    del data
    faces = dict(enumerate(result.faces)) if request.faces_path else {}
    output_writer.write_images(pending_paths, result, faces)
    output_writer.remove_obsolete_outputs(conflicting_paths, task.get_previous_paths(output_types))

    records, stdout_data = [], b""
    if task.needs_records:
        from skinseg.inference.table_formats import create_record

        records.append(create_record(None, result.image_data.colours, result, faces, request))
    if to_stdout:
        output = OUTPUT_TYPES[request.output_types[0]]
        stdout_data = (encode_jpeg if output.is_lossy else encode_png)(output.render(result, faces))
    warnings += get_colour_warnings(source.path, result.image_data.colours, model)
    return TaskResult("segmented", warnings, digest, records, stdout_data)
