import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.digest import compute_sha256
from autotune.errors import Status, TuneError
from autotune.space.routes import Route
from autotune.store.atomic import write_atomically
from autotune.store.cache import MAX_LINE_BYTES, Cache
from autotune.store.engine_store import EngineStore
from autotune.store.paths import SweepFiles
from autotune.store.rows import Row

PATH = Path("cache.json")
HEADER = {"argv": ["x"], "tuning_expr": "-a=[1]", "format_version": 1}
ROWS = st.lists(
    st.builds(Row, st.just(Route(["-a=1"])), st.just(Status.CRASH), st.text(), st.integers(0, 99))
    | st.builds(lambda ms: Row(Route(), Status.OK, ms=ms, score=ms), st.floats(1e-6, 1e6)),
    min_size=1,
    max_size=4,
)


@given(ROWS, st.data())
def test_a_cache_truncated_anywhere_keeps_its_complete_rows_and_can_be_appended_to(rows, data):
    Cache(PATH, HEADER, rows).save_all()
    content = PATH.read_bytes()
    length = data.draw(st.integers(content.index(b"\n"), len(content)))
    PATH.write_bytes(content[:length])
    cache = Cache.from_file(PATH)
    complete_rows = rows[: content[: length + 1].count(b"\n") - 1]
    assert cache.rows == complete_rows
    if cache.is_truncated:
        cache.save_all()
    cache.append_row(rows[0])
    assert Cache.from_file(PATH).rows == [*complete_rows, rows[0]]


@given(
    st.sampled_from(["iter", "build_route", "status", "gpu_time", "score", "noise"]),
    st.sampled_from([[], {}, None]),
)
def test_a_damaged_row_is_reported_with_its_line(key, value):
    valid_row = Row(Route(), Status.OK, ms=1, score=1).to_json()
    PATH.write_text(
        "".join(
            f"{json.dumps(entry)}\n"
            for entry in (HEADER, valid_row, valid_row | {key: value}, valid_row)
        )
    )
    with pytest.raises(TuneError, match="Line 3 of"):
        Cache.from_file(PATH)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"[1]\n", "Is it a tuning cache"),
        (b"\xff\n", "Line 1"),
        (json.dumps(HEADER | {"format_version": 99}).encode(), "Upgrade"),
        (b" " * (MAX_LINE_BYTES + 1), "longer than"),
    ],
    ids=range(5),
)
def test_a_file_that_is_not_a_cache_is_refused(content, message):
    PATH.write_bytes(content)
    with pytest.raises(TuneError, match=message):
        Cache.from_file(PATH)


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    PATH.write_text("old")
    with pytest.raises(TuneError, match="No space"), write_atomically(PATH) as staged:
        staged.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(path, path.read_text()) for path in Path().iterdir()] == [(PATH, "old")]


def test_a_second_holder_of_the_lock_is_refused():
    with (
        SweepFiles(PATH).acquire_lock(),
        pytest.raises(TuneError, match="Another process"),
        SweepFiles(PATH).acquire_lock(),
    ):
        pass
    with SweepFiles(PATH).acquire_lock():
        assert Path(".cache.lock").exists()


def test_a_damaged_engine_is_neither_reused_nor_delivered():
    engine_store = EngineStore(Path("engines"))
    Path("new").write_text("engine")
    engine_store.add_engine(Path("new"), sha256 := compute_sha256([Path("new")]))
    engine_store.get_path(sha256).write_text("engin")
    with pytest.raises(TuneError, match="has changed"):
        engine_store.export_engine(sha256, Path("out"))
    assert not Path("out").exists()
    assert not EngineStore(Path("engines")).acquire_engine(sha256)
