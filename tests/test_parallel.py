import os
from threading import Event

import pytest

from skinseg.inference.executors import split_into_chunks
from skinseg.parallel import get_core_count, map_live_stream


@pytest.mark.compatibility
def test_core_count_respects_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert get_core_count() == 1


@pytest.mark.compatibility
def test_live_stream_yields_result_before_next_item():
    result_consumed = Event()

    def generate_items():
        yield 1
        assert result_consumed.wait(60)
        yield 2
        raise KeyError("source failed")

    results = map_live_stream(str, generate_items(), jobs=2)
    assert next(results) == "1"
    result_consumed.set()
    assert next(results) == "2"
    with pytest.raises(KeyError, match="source failed"):
        next(results)


@pytest.mark.parametrize("count", [1, 16, 17, 200, 203])
def test_chunks_cover_all_tasks_and_end_with_single_task(count):
    chunks = list(split_into_chunks(range(count), 2))
    assert [task for chunk in chunks for task in chunk] == list(range(count))
    assert len(chunks[-1]) == 1 and len(chunks) <= count / 8 + 16
