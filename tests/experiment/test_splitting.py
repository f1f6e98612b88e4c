"""Subset assignment, duplicate grouping, and the preservation of user-written splits."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from skinseg.datasets.fingerprints import compute_fingerprint, find_near_duplicates
from skinseg.datasets.pairing import Pair
from skinseg.experiment.config import SUBSETS, SplitConfig
from skinseg.experiment.splitting import assign_splits
from tests.helpers.common import get_cli_error, make_scene, read_pixels, run_cli, save_file

FRACTION_OPTIONS = "--set", "split={train: 0.6, validation: 0.2, test: 0.2}"


def assign_by_digest(digests, split):
    groups = defaultdict(list)
    for pair, digest in digests.items():
        groups[digest] = sorted([*groups[digest], pair])
    return assign_splits(groups, split)


def read_split_images(config):
    record = json.loads((config.parent / "run/split.json").read_text())
    return {name: [pair["image"] for pair in record[name]] for name in SUBSETS}


def copy_with_other_metadata(directory, source, target):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", target)
    save_file(directory / "images" / target, read_pixels(directory / "images" / source), pnginfo=text, compress_level=1)
    shutil.copy(directory / "masks" / source, directory / "masks" / target)


def write_lists(config, **lists):
    for name, text in lists.items():
        save_file(config.parent / f"{name}.txt", text.encode())
    return [f"--set=split.{name}={config.parent / name}.txt" for name in lists]


def write_custom_split(config, **changes):
    pairs = [{"image": f"{index}.png", "mask": f"{index}.png"} for index in range(9)]
    record = {"train": pairs[:3], "validation": pairs[3:6], "test": pairs[6:]} | changes
    return save_file(
        config.parent / "run/split.json", json.dumps({name: pairs for name, pairs in record.items() if pairs}).encode()
    )


@given(
    st.lists(st.integers(0, 60), min_size=40, max_size=60).filter(lambda digests: len(set(digests)) > 15),
    st.integers(0, 9),
)
def test_count_split_is_exact_disjoint_and_order_independent(contents, seed):
    digests = {Pair(f"{index}.jpg", ""): str(content) for index, content in enumerate(contents)}
    split = SplitConfig(seed=seed, train=5, validation=4, test=3)
    subsets = assign_by_digest(digests, split)
    assert [len(pairs) for pairs in subsets.values()] == [5, 4, 3]
    digest_sets = [{digests[pair] for pair in pairs} for pairs in subsets.values()]
    assert sum(map(len, digest_sets)) == len(set.union(*digest_sets))
    assert assign_by_digest(dict(reversed(digests.items())), split) == subsets


@given(st.lists(st.integers(1, 30), min_size=3, max_size=12), st.integers(0, 9))
def test_fraction_split_keeps_groups_and_fills_subsets(sizes, seed):
    digests = {Pair(f"{group}/{index}", ""): str(group) for group, size in enumerate(sizes) for index in range(size)}
    subsets = assign_by_digest(digests, SplitConfig(seed=seed, keep_together="folder")).values()
    assert all(subsets) and sum(map(len, subsets)) == len(digests)
    assert sum(len({digests[pair] for pair in pairs}) for pairs in subsets) == len(sizes)


@pytest.mark.parametrize(("count", "sizes"), [(23, [15, 4, 4]), (20, [12, 4, 4])])
def test_fraction_split_sizes_and_seed_dependence(count, sizes):
    digests = {Pair(f"{index}.jpg", ""): str(index) for index in range(count)}
    first, second = (assign_by_digest(digests, SplitConfig(seed=seed)) for seed in (0, 1))
    assert [len(pairs) for pairs in first.values()] == sizes and first != second


@pytest.mark.parametrize("full_fraction", ["100%", "1.0"])
def test_full_fraction_requires_other_subsets_empty(config, full_fraction):
    assert "6 + 6 + 18 images" in get_cli_error("split", config, f"--set=split.test={full_fraction}")
    run_cli("split", config, "--set=split.train=0", "--set=split.validation=0", f"--set=split.test={full_fraction}")
    assert len(read_split_images(config)["test"]) == 18


def test_insufficient_pairs_error_reports_counts(config):
    for path in sorted((config.parent / "masks").iterdir())[2:]:
        path.unlink()
    assert "1 + 1 + 1 images were requested, but there are 2 pairs" in get_cli_error("split", config, *FRACTION_OPTIONS)


def test_metadata_only_duplicates_share_subset(config):
    for index in range(18):
        copy_with_other_metadata(config.parent, f"{index}.png", f"{index}.copy.png")
    result = run_cli("split", config, "--set=split={train: 12, validation: 8, test: 8}")
    scenes = [{name.split(".")[0] for name in names} for names in read_split_images(config).values()]
    assert sum(map(len, scenes)) == len(set.union(*scenes)) and "12 train, 8 validation, 8 test" in result.stdout


@pytest.mark.parametrize("use_csv", [False, True])
def test_subject_images_share_subset(config, use_csv):
    for path in list(config.parent.glob("*/*.png")):
        index = int(path.stem)
        directory = "" if use_csv else f"all/s{index % 6}/clip{index}"
        save_file(path.parent / directory / f"{index % 6}-{index}.png", path.read_bytes())
        path.unlink()
    rows = "".join(f"{index % 6}-{index},30,{index % 6}\n" for index in range(18))
    table = save_file(config.parent / "who.csv", f"file,age,subject\n{rows}".encode())
    run_cli(
        "split", config, *FRACTION_OPTIONS, f"--set=split.keep_together={f'{table}:subject' if use_csv else 'folder'}"
    )
    subsets = read_split_images(config).values()
    assert sum(map(len, subsets)) == 18 and sum(len({Path(name).name[0] for name in names}) for names in subsets) == 6


def test_list_files_and_test_duplicate_exclusion(config):
    copy_with_other_metadata(config.parent, "9.png", "2.png")
    lists = write_lists(
        config, train="\ufefffile\r\n0\r\n\r\n001\r\n2.png\r\n", validation="# v\n5\n", test="img/9.jpg,1"
    )
    result = run_cli("split", config, *lists)
    assert read_split_images(config) == {"train": ["0.png", "1.png"], "validation": ["5.png"], "test": ["9.png"]}
    assert "2.png (train) is grouped with 9.png (test)" in result.stderr
    write_lists(config, test="9\n10")
    assert "split settings changed" in get_cli_error("train", config, *lists)
    write_lists(config, test="9\nnine")
    assert "test.txt, line 2: 'nine'" in get_cli_error("split", config, *lists)
    write_lists(config, test="")
    assert "test.txt: it lists no images" in get_cli_error("split", config, *lists)
    write_lists(config, test="0")
    assert "0.png is in both train and test" in get_cli_error("split", config, *lists)


def test_split_depends_only_on_pixels(config):
    run_cli("split", config, *FRACTION_OPTIONS)
    expected = {
        name: sorted(f"{17 - int(Path(image).stem)}.png" for image in images)
        for name, images in read_split_images(config).items()
    }
    for seed in range(18):
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", "edited")
        save_file(config.parent / f"images/{17 - seed}.png", make_scene(seed)[0], pnginfo=text)
    run_cli("split", config, *FRACTION_OPTIONS, "--overwrite")
    assert read_split_images(config) == expected


@pytest.mark.parametrize("seed", range(3))
def test_near_duplicates_share_subset(config, seed):
    for index in range(18):
        image, mask = map(Image.fromarray, make_scene(index))
        variants = {"q.jpg": (image, mask), "large.jpg": (image.resize((96, 72)), mask.resize((96, 72)))}
        for name, (image, mask) in variants.items():
            save_file(config.parent / f"images/{index}.{name}", image, quality=60)
            save_file(config.parent / f"masks/{index}.{name}.png", mask)

    def count_scenes():
        return sum(len({name.split(".")[0] for name in names}) for names in read_split_images(config).values())

    run_cli("split", config, *FRACTION_OPTIONS, f"--set=split.seed={seed}")
    assert count_scenes() == 18 and sum(map(len, read_split_images(config).values())) == 54
    run_cli("split", config, *FRACTION_OPTIONS, "--set=split.group_similar=false")
    assert count_scenes() > 18


@pytest.mark.compatibility
def test_near_duplicate_detection(tmp_path, astronaut):
    original = Image.fromarray(astronaut)
    changed = astronaut.copy()
    changed[300:364, 96:160] = 0, 0, 255
    copies = [original, original.resize((150, 150)), *map(original.transpose, Image.Transpose)]
    others = [changed, astronaut[:400, :400], astronaut // 2, astronaut[..., ::-1], astronaut[..., 0]]
    others += [np.full((9, 9, 3), level, np.uint8) for level in (100, 110)]
    paths = [save_file(tmp_path / f"{index}.jpg", image, quality=40) for index, image in enumerate(copies + others)]
    pairs = set(find_near_duplicates([compute_fingerprint(path, 1).thumbnail for path in paths]))
    assert pairs == {(first, second) for first in range(9) for second in range(9) if first != second}


def test_validation_is_taken_from_training_list(config):
    run_cli("split", config, "--set=split.validation=2", *write_lists(config, train="0\n1\n2\n3\n4", test="8\n9"))
    train, validation, test = read_split_images(config).values()
    assert sorted(train + validation) == [f"{n}.png" for n in range(5)] and len(validation) == len(test) == 2


@pytest.mark.parametrize("has_provenance", [True, False])
def test_edited_split_is_preserved(config, has_provenance):
    run_cli("split", config)
    path = config.parent / "run/split.json"
    record = {key: value for key, value in json.loads(path.read_text()).items() if has_provenance or key != "stamp"}
    record["train"][0], record["test"][0] = record["test"][0], record["train"][0]
    path.write_text(text := json.dumps(record, indent=1) + "\n")
    save_file(config.parent / "masks/3.png", make_scene(99)[1])
    assert "using its lists unchanged" in run_cli("run", config).stderr
    assert "--overwrite" in get_cli_error("split", config)
    assert "the split.* settings have changed" in get_cli_error("run", config, "--set=split.seed=1")
    assert path.read_text() == text
    run_cli("split", config, "--overwrite")
    assert path.read_text() != text


def test_custom_split_is_preserved_and_tracks_data_changes(config):
    renamed_mask = (config.parent / "masks/6.png").rename(config.parent / "masks/sixth.png")
    text = write_custom_split(config, test=[{"image": "6.png", "mask": "sixth.png"}]).read_text()
    run_cli("run", config, "--overwrite")
    assert (config.parent / "run/split.json").read_text() == text
    assert json.loads((config.parent / "run/evaluation.json").read_text())["images"] == ["6.png"]
    save_file(renamed_mask, make_scene(99)[1])
    assert "photos or masks changed" in get_cli_error("evaluate", config)


def test_custom_split_is_validated(config):
    copy_with_other_metadata(config.parent, "7.png", "1.png")
    write_custom_split(config)
    assert "1.png (train) is grouped with 7.png (test)" in run_cli("train", config).stderr
    for path in (config.parent / "masks").iterdir():
        save_file(path, ~read_pixels(path))
    assert "look inverted" in get_cli_error("train", config, "--overwrite")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test": [{"image": "0.png", "mask": "0.png"}]}, "0.png is in both train and test"),
        ({"test": [{"image": "8.png", "msk": "8.png"}]}, "test, entry 1"),
        ({"test": [{"image": "88.png", "mask": "8.png"}]}, "88.png: no such file"),
        ({"test": None, "tset": [1]}, "did you mean 'tset'"),
    ],
)
def test_malformed_custom_split_error_omits_regeneration_hint(config, changes, message):
    write_custom_split(config, **changes)
    error_message = get_cli_error("run", config)
    assert message in error_message and "skinseg split" not in error_message
