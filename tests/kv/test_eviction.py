"""A store's limit: the journal, eviction, and writers that are killed."""

import errno
import itertools
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from support.harness import run
from support.scenarios.caches import flip_a_bit
from support.scenarios.paged_store import Rank, files_of, ranks_of, store_in

from hetccl.kv.storage import eviction, journal, locks, partfile
from hetccl.kv.storage.journal import Journal

LAYERS = [(2, 40, torch.uint8)]
# The size of a whole block's file.
BLOCK = 1000


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(journal, "_SEGMENT_RECORDS", 7)


def limited(folder, blocks):
    return store_in(folder, blocks and blocks * BLOCK, LAYERS)


def save(store, keys):
    return store.save(list(keys), [torch.zeros(len(keys), 2, 8, 40, dtype=torch.uint8)])


def present(store, keys):
    return [key for key in keys if store.lookup([key])]


def sizes(folder):
    files = folder.glob("??/**/*.safetensors")
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def assert_accounted(folder, blocks):
    """Every file has a record, and the records add up to a total within the limit."""
    usage = Journal(str(folder)).glance()
    records = list(Journal(str(folder)).read(usage.queue))
    assert sizes(folder).items() <= {(record.name, record.nbytes) for record in records}
    assert sum(record.nbytes for record in records) == usage.total <= blocks * BLOCK


def test_a_thread_evicts_and_saves_wait_for_it_only_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_FEW_FILES", 100)
    store = limited(tmp_path, 100)
    # The second time marks every block as used.
    for _ in range(2):
        save(store, range(50)), save(store, range(50, 95))
    assert {*sizes(tmp_path).values()} == {BLOCK} and not store.stats()["blocks_evicted"]
    evictor, unlink, disk = store._files._evictor, os.unlink, threading.Event()

    def slowly(path):
        assert not path.endswith(".safetensors") or disk.wait(30)
        unlink(path)

    monkeypatch.setattr(os, "unlink", slowly)
    evictor._list = None
    assert [save(store, [key]) for key in range(95, 100)] == [1] * 5
    assert len(sizes(tmp_path)) == 100 and evictor._thread.is_alive()
    with ThreadPoolExecutor(1) as pool:
        at_the_limit = pool.submit(save, store, [100])
        assert not wait([at_the_limit], 0.02).done
        disk.set()
        assert at_the_limit.result() == 1
    evictor._thread.join()
    assert 93 <= len(sizes(tmp_path)) <= 94
    assert len(os.listdir(tmp_path / "journal")) <= 95 // 7 + 2
    assert_accounted(tmp_path, 100)


def test_used_blocks_stay_and_a_prompt_goes_from_its_end(tmp_path):
    store, loaded, continued = limited(tmp_path, 60), ["a", "b"], ["c", "d"]
    Rank(store, loaded).save(), save(store, continued), save(store, range(40))
    assert Rank(store, loaded).load() == 2
    Rank(store, [*continued, "e"]).save(skip=2)
    save(store, range(100, 135))
    assert present(store, range(40)) == [*range(17)]
    assert present(store, "abcde") == [*"abcde"]


@pytest.mark.parametrize(("blocks", "kept"), [(2, 64), (16, 52)], ids=["with room", "without"])
def test_a_writer_without_room_does_not_wait_for_a_long_search(blocks, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_RECORDS_A_TURN", 4)
    monkeypatch.setattr(eviction, "_MOST_SPARED", 8)
    store = limited(tmp_path, 100)
    save(store, range(64)), save(store, range(100, 131)), save(store, range(64))
    assert save(store, range(200, 200 + blocks)) == blocks
    # Used blocks are given up only until the new ones fit: 11 of them, in turns of 4.
    assert len(present(store, range(64))) == kept
    assert_accounted(tmp_path, 100)


def test_writers_go_on_while_another_process_evicts(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_LOCK_SECONDS", 0)
    store = limited(tmp_path, 40)
    save(store, range(20)), save(store, range(20, 38))
    with locks.locked(f"{tmp_path}/evicting"):
        assert [save(store, [key]) for key in "abc"] == [1, 1, 0]
    assert "held the store's lock" in caplog.text
    unlink, other, saved = os.unlink, limited(tmp_path, None), []

    def after_a_save(path):
        if path.endswith(".safetensors") and not saved:
            saved.append(save(other, ["meanwhile"]))
        unlink(path)

    monkeypatch.setattr(os, "unlink", after_a_save)
    assert save(store, ["c"]) == 1 and saved == [1]
    assert_accounted(tmp_path, 40)


def test_a_lower_limit_is_kept_and_parts_leave_no_folders(tmp_path):
    for rank in ranks_of(limited(tmp_path, None), [*range(50)], 2):
        rank.save()
    store = limited(tmp_path, 4)
    assert save(store, "abc") == 3 and present(store, "abc") == [*"abc"]
    assert_accounted(tmp_path, 4)
    assert all(any(path.iterdir()) for path in tmp_path.glob("??/*") if path.is_dir())


def as_the_release_writes(folder, evicts=False):
    """Adds a block, and writes only the total in `usage`. Evicting leaves that total as it was."""
    evicted = [*folder.glob("??/*/*")][: 2 * evicts]
    nbytes = sum(path.stat().st_size for path in evicted) or BLOCK
    for path in evicted:
        path.unlink()
    (folder / "ab").mkdir(exist_ok=True)
    (path := folder / "ab" / f"{'ab' * 32}.safetensors").write_bytes(bytes(nbytes))
    os.utime(path, (1, 1))
    with (folder / "usage").open("r+b", buffering=0) as usage:
        os.pwrite(usage.fileno(), b"%20d" % (int(usage.read(20)) + BLOCK * (not evicts)), 0)


MISHAPS = {
    "an older writer": as_the_release_writes,
    "an older writer that evicts": lambda folder: as_the_release_writes(folder, evicts=True),
    "no usage": lambda folder: (folder / "usage").unlink(),
    "a damaged usage": lambda folder: flip_a_bit(folder / "usage", 39),
    "no journal": lambda folder: shutil.rmtree(folder / "journal"),
    "a short segment": lambda folder: os.truncate(folder / "journal/1", 200),
    "a damaged record": lambda folder: flip_a_bit(folder / "journal/0", 128 + 9),
    "deleted blocks": lambda folder: [shutil.rmtree(path) for path in folder.glob("[0-7]?")],
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_the_limit_holds_after_a_mishap(mishap, tmp_path):
    store = limited(tmp_path, 20)
    for rank in ranks_of(store, [*range(8)], 2):
        rank.save()
    mishap(tmp_path)
    for first in range(100, 124, 3):
        assert save(store, range(first, first + 3)) == 3
        assert sum(sizes(tmp_path).values()) <= 20 * BLOCK
    assert len(present(store, range(100, 124))) == len(sizes(tmp_path)) == 19
    assert_accounted(tmp_path, 20)


def test_a_record_cannot_name_a_file_that_is_not_a_block(tmp_path, caplog):
    store, notes = limited(tmp_path / "store", 4), tmp_path / "notes"
    notes.write_text("not the store's")
    save(store, "abc")
    Journal(str(store.folder)).append(range(0), [journal.Record(1 << 62, BLOCK, "../notes")])
    assert save(store, "def") == 3 and notes.exists() and "listed again" in caplog.text


def test_a_block_that_cannot_be_deleted_does_not_stop_eviction(tmp_path, caplog):
    store = limited(tmp_path, 4)

    def make_undeletable(key):
        [path] = files_of(store, key)
        path.unlink(), path.mkdir(), os.utime(path, (1, 1))

    save(store, "abc"), make_undeletable("c")
    assert save(store, "de") == 2 and present(store, "abde") == [*"de"]
    assert "cannot be evicted" in caplog.text
    make_undeletable("d"), make_undeletable("e")
    assert save(store, "fg") == 0 and "leaves no room" in caplog.text


@pytest.mark.parametrize("room", [1, 5, 20])
def test_a_disk_that_fills_keeps_the_beginning_of_the_prompt(room, tmp_path, monkeypatch, caplog):
    store, write_all = limited(tmp_path, 100), partfile.write_all

    def write_within_room(fd, header):
        if len(sizes(tmp_path)) + len(os.listdir(tmp_path / "drafts")) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_all(fd, header)

    monkeypatch.setattr(partfile, "write_all", write_within_room)
    assert save(store, range(40)) == store.lookup(range(40)) == len(sizes(tmp_path)) == room
    assert store.stats()["blocks_unsaved"] == 40 - room and "No space left" in caplog.text
    assert_accounted(tmp_path, 100)


def test_a_save_that_fails_in_mid_batch_counts_what_it_saved(tmp_path):
    store = limited(tmp_path, None)
    save(store, "a")
    [path] = files_of(store, "a")
    shutil.rmtree(path.parent), path.parent.touch()
    assert save(store, "abc") == 2 and present(store, "abc") == [*"bc"]
    assert store.stats()["blocks_unsaved"] == 1


def killed_at_each_step(launch, folder):
    """Kills a writer before each call that changes the folder. Returns how many there are."""
    journal._SEGMENT_RECORDS = 3
    first = limited(folder / "first", 8)
    for rank in ranks_of(first, [*range(5)], 2):
        rank.save()
    Rank(first, [4]).load()
    for step in itertools.count():
        copy = shutil.copytree(first.folder, folder / str(step))
        if not (child := os.fork()):
            calls = itertools.count()

            def fatal(call, step=step, calls=calls):
                def maybe(*given, **named):
                    if next(calls) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return call(*given, **named)

                return maybe

            try:
                for name in ("pwrite", "rename", "unlink", "mkdir", "rmdir", "utime"):
                    setattr(os, name, fatal(getattr(os, name)))
                Rank(limited(copy, 8), [*"abc"], (0, 2)).save()
                (copy / "usage").write_bytes((copy / "usage").read_bytes()[:20])
                Rank(limited(copy, 8), [*"abc"], (1, 2)).save()
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        store = limited(copy, 8)
        assert_accounted(copy, 8)
        assert not os.listdir(copy / "drafts")
        for key in (*range(5), *"abc"):
            assert store.lookup([key]) == Rank(store, [key]).load()
        assert Rank(store, [*range(100, 107)]).save() == 7
        assert_accounted(copy, 8)
        if code != -signal.SIGKILL:
            assert code == 0
            return step


@pytest.mark.slow
def test_a_writer_may_be_killed_at_any_step(tmp_path):
    assert run(killed_at_each_step, [{}], tmp_path, init=False, limit=120)[0] > 40


def shares_a_folder(launch, folder):
    journal._SEGMENT_RECORDS = 7
    # One of the processes evicts as it saves, and the others on threads.
    if launch.rank:
        eviction._FEW_FILES = 0
    store = limited(folder, 30)

    def work(seed):
        chance = random.Random(seed)
        for _ in range(40):
            prompt = chance.randrange(20)
            keys = [(prompt, index) for index in range(chance.randint(1, 6))]
            for rank in ranks_of(store, keys, chance.choice([1, 2])):
                rank.save()
            Rank(store, keys).load()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [2 * launch.rank, 2 * launch.rank + 1]))
    return store.stats()


@pytest.mark.slow
def test_processes_and_threads_share_one_limit(tmp_path):
    every = run(shares_a_folder, [{}] * 3, tmp_path, init=False)
    for kind in ("unsaved", "torn", "corrupt", "foreign", "unreadable"):
        assert not any(stats[f"blocks_{kind}"] for stats in every)
    assert sum(stats["blocks_evicted"] for stats in every)
    assert_accounted(tmp_path, 30)
