"""Tests with a real Dask scheduler and two worker processes on the loopback interface."""

import json
import subprocess
import sys
import time

import pytest

from skinseg.parallel import submit_with_prefetch
from tests.helpers.common import COMMAND, import_or_skip, make_scene, run_cli, save_file, snapshot_directory

distributed = import_or_skip("distributed")


@pytest.fixture
def cluster(tmp_path):
    def start_process(*arguments):
        loopback_options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", *arguments, *loopback_options]
        return subprocess.Popen(command, cwd=cluster_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    cluster_directory = tmp_path / "cluster"
    cluster_directory.mkdir()
    scheduler_file = cluster_directory / "scheduler.json"
    processes = [start_process("distributed.cli.dask_scheduler", "--port", "0", "--scheduler-file", scheduler_file)]
    processes += [
        start_process(
            "distributed.cli.dask_worker", "--scheduler-file", scheduler_file, "--nthreads", "1", "--no-nanny"
        )
        for _ in range(2)
    ]
    try:
        with distributed.Client(scheduler_file=str(scheduler_file), timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(scheduler_file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_worker_failure_loses_no_output(tmp_path, cluster, monkeypatch):
    address, workers = cluster
    monkeypatch.chdir(tmp_path)
    for seed in range(75):
        save_file(tmp_path / f"in/{seed % 3}/{seed}.jpg", make_scene(seed, (200, 240))[0])
    save_file(tmp_path / "in/bad.jpg", b"")
    from tests.inference.test_video_task import write_scene_clip

    write_scene_clip(tmp_path / "in/clip.mp4")

    def build_arguments(directory):
        table_options = "--stats", f"{directory}/s.csv", "--coco", f"{directory}/c.json"
        return ["segment", "in", "-o", directory, "--output", "mask,overlay", *table_options]

    with subprocess.Popen(
        [*COMMAND, *build_arguments("remote"), "--scheduler", address],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while (output_count := len(list(tmp_path.glob("remote/*/*.png")))) < 15 and process.poll() is None:
            time.sleep(0.002)
        workers[0].kill()
        stdout, stderr = process.communicate(timeout=120)
    assert 15 <= output_count < 75, stderr
    assert process.returncode == 1 and stdout.endswith(", 1 failed\n") and "bad.jpg: the file is empty" in stderr
    run_cli(*build_arguments("local"), expected_status=1)
    assert snapshot_directory(tmp_path / "remote") == snapshot_directory(tmp_path / "local")


@pytest.mark.compatibility
def test_loss_of_all_workers_is_reported(tmp_path, cluster, monkeypatch):
    from skinseg.inference import dask_executor

    address, workers = cluster
    for seed in range(40):
        save_file(tmp_path / f"in/{seed}.png", make_scene(seed)[0])

    def kill_workers_and_submit(*arguments):
        for worker in workers:
            worker.kill()
            worker.wait()
        return submit_with_prefetch(*arguments)

    monkeypatch.setattr(dask_executor, "submit_with_prefetch", kill_workers_and_submit)
    monkeypatch.setattr(dask_executor, "_WORKER_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(dask_executor, "_POLL_INTERVAL_SECONDS", 0.1)
    result = run_cli(
        "segment", tmp_path / "in", "-o", tmp_path / "out", "-m", "paper", "--scheduler", address, expected_status=1
    )
    assert "no workers left" in result.stderr and "rerun" in result.stderr
