"""Stateful test of the overwrite rule. Outputs are verified by decoding them, not by their provenance records."""

import io
import shutil
import tempfile
from functools import cache
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from skinseg import Model, load_model, measure
from skinseg.cli.main import main
from tests.helpers.common import make_scene, read_csv_rows, read_pixels, save_file, snapshot_directory

MODEL = load_model("paper")
SUFFIXES = {"mask": ".png", "cutout": ".cutout.png"}
DIRECTORIES = st.sampled_from(["card", "card", "archive"])
STEMS = st.sampled_from("abc")


@cache
def compute_expected_outputs(seed):
    """Return the pixels of each output of the image with this `seed`, and the cells that identify its CSV row."""
    image = make_scene(seed)[0]
    mask = MODEL.segment(image).mask
    cutout, measurements = np.dstack([image, mask * 255]) * mask[..., None], measure(image, mask)
    return {
        "mask": mask * 255,
        "cutout": cutout,
        "row": (str(measurements.skin_pixels), str(measurements.mean_g or "")),
    }


class OverwriteMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.seeds = Path(tempfile.mkdtemp()), count()
        self.table_path = self.root / "stats.csv"
        # The seed of each stem's image, or None if the file is truncated.
        self.inputs = {"card": {}, "archive": {}}
        self.edited_files, self.last_command = set(), None

    def teardown(self):
        shutil.rmtree(self.root)

    def read_outputs(self):
        return snapshot_directory(self.root / "out")

    def read_rows(self):
        table_rows = read_csv_rows(self.table_path) if self.table_path.exists() else []
        return [(row["source"], (row["skin_pixels"], row["mean_g"])) for row in table_rows]

    @initialize()
    def segment_initial_inputs(self):
        self.replace_input_directory({"a", "b"})
        self.run_segment("card", "mask,cutout", True, False, None)

    @rule(directory=DIRECTORIES, stem=STEMS)
    def add_or_edit_image(self, directory, stem):
        self.inputs[directory][stem] = next(self.seeds)
        save_file(self.root / directory / f"{stem}.bmp", make_scene(self.inputs[directory][stem])[0])

    @rule(stems=st.sets(STEMS, min_size=1))
    def replace_input_directory(self, stems):
        shutil.rmtree(self.root / "card", ignore_errors=True)
        self.inputs["card"] = {}
        for stem in sorted(stems):
            self.add_or_edit_image("card", stem)

    @precondition(lambda self: self.inputs["card"])
    @rule()
    def rename_input_directory(self):
        shutil.rmtree(self.root / "archive", ignore_errors=True)
        (self.root / "card").rename(self.root / "archive")
        self.inputs = {"card": {}, "archive": self.inputs["card"]}

    @rule(directory=DIRECTORIES, stem=STEMS)
    def truncate_image(self, directory, stem):
        if stem in self.inputs[directory]:
            path, self.inputs[directory][stem] = self.root / directory / f"{stem}.bmp", None
            save_file(path, path.read_bytes()[:500])

    @rule(stem=STEMS)
    def edit_mask(self, stem):
        if (path := self.root / f"out/{stem}.png").exists():
            self.edited_files.add(save_file(path, 255 - read_pixels(path)).read_bytes())

    @rule(overwrite=st.booleans())
    def rerun_last_command(self, overwrite):
        self.run_segment(*self.last_command, overwrite, None)

    @rule(
        directory=DIRECTORIES,
        output_types=st.sampled_from(["mask", "cutout", "mask,cutout"]),
        with_table=st.booleans(),
        overwrite=st.booleans(),
        interrupt_index=st.none() | st.integers(0, 2),
    )
    def run_segment(self, directory, output_types, with_table, overwrite, interrupt_index):
        self.last_command, sources = (directory, output_types, with_table), self.inputs[directory]
        previous_outputs, previous_rows, call_indices = self.read_outputs(), self.read_rows(), count()

        def segment_or_raise_interrupt(*arguments, segment=Model.segment_with_options, **options):
            if next(call_indices) == interrupt_index:
                raise KeyboardInterrupt
            return segment(*arguments, **options)

        arguments = [
            "segment",
            self.root / directory,
            "-o",
            self.root / "out",
            "--output",
            output_types,
            "-mpaper",
            "-j1",
        ]
        arguments += ["--stats", self.table_path] * with_table + ["--overwrite"] * overwrite
        with mock.patch.object(Model, "segment_with_options", segment_or_raise_interrupt):
            result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        outputs, table_rows, succeeded = self.read_outputs(), self.read_rows(), result.exit_code == 0

        # No result disappears without --overwrite, nor because its source failed.
        for name, data in previous_outputs.items():
            if not overwrite or sources.get(name[0]) is None:
                assert outputs.get(name) == data, f"{name} was lost"
        for row in previous_rows:
            if not overwrite or sources.get(row[0][0], 0) is None or "Aborted" in result.stderr:
                assert row in table_rows, f"the row of {row[0]} was lost"

        # Where a run wrote an output or reported success, every output shows the current source.
        changed_stems = {name[0] for name in outputs if outputs[name] != previous_outputs.get(name)}
        for stem in sources if succeeded else changed_stems:
            for output_type, suffix in SUFFIXES.items():
                data = outputs.get(stem + suffix)
                if output_type in output_types or (data and data not in self.edited_files):
                    expected = compute_expected_outputs(sources[stem])[output_type]
                    assert np.array_equal(read_pixels(io.BytesIO(data)), expected), (
                        f"{stem + suffix} shows another image"
                    )
        if succeeded and with_table:
            assert table_rows == [
                (f"{stem}.bmp", compute_expected_outputs(sources[stem])["row"]) for stem in sorted(sources)
            ]
        if overwrite and interrupt_index is None and sources and None not in sources.values():
            assert succeeded, result.output


TestOverwriteRule = OverwriteMachine.TestCase
TestOverwriteRule.settings = settings(max_examples=40, stateful_step_count=15)
