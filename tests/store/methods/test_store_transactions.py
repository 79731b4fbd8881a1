"""Who sees a transaction's writes, and when."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from durability_fixtures import connect, files, listed, rows
from helpers import in_forked_child, needs_fork
from store_faults import is_locked

import sluicedb


@pytest.mark.parametrize("count", [2, 100], ids=["in the log", "in drafts"])
def test_only_the_block_sees_its_writes_until_it_ends(db, folder, small, count):
    db.add(*rows([-1], 0))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # so that the thread inherits nothing from the block
        with db.transaction():
            assert db.delete(where={"stamp": 0}) == 1
            db.add(*rows(range(count), 1))
            assert db.search([0, 0], 1).ids == [0] and len(db) == count
            assert pool.submit(len, db).result() == len(connect(folder)) == 1
            with pytest.raises(sluicedb.LockTimeoutError):
                pool.submit(connect(folder, timeout=0).delete, -1).result()
    assert connect(folder).count({"stamp": 1}) == len(db) == count


@pytest.mark.parametrize("count", [2, 100], ids=["in the log", "in drafts"])
def test_an_exception_undoes_everything_and_reaches_the_caller(db, folder, small, count):
    db.add(*rows([-1], 0))
    own = FileNotFoundError("a.md")
    with pytest.raises(FileNotFoundError) as raised, db.transaction():
        db.add(*rows(range(count), 1))
        db.rename_field("stamp", "mark")
        raise own
    assert raised.value is own and db.get([-1]).metadata == [{"stamp": 0}] and len(db) == 1
    assert files(folder) == listed(db) and not is_locked(folder)


def test_a_failed_write_or_inner_block_is_undone_alone(db):
    with db.transaction():
        db.add(*rows([1], 0))
        with pytest.raises(sluicedb.DuplicateIdError), db.transaction():
            db.add(*rows([2], 0))
            db.add(*rows([3, 1], 0))
        db.add(*rows([4], 0))
    assert db.search([0, 0]).ids == [1, 4] and db.get(4).vectors.tolist() == [[4, 0]]


def test_calls_that_cannot_join_are_refused(db, folder):
    other = connect(folder)
    with db.transaction():
        db.add(*rows([1], 0))
        for call in db.compact, db.create_index, lambda: other.delete(1):
            with pytest.raises(sluicedb.ConcurrencyError, match="transaction"):
                call()
    assert len(other) == 1
    with pytest.raises(sluicedb.ReadOnlyError):
        connect(folder, read_only=True).transaction()


def test_closing_inside_the_block_commits_nothing(db, folder):
    with pytest.raises(sluicedb.ClosedError), db.transaction():
        db.add(*rows([1], 0))
        db.close()
    assert not is_locked(folder) and len(connect(folder)) == 0


def test_another_task_is_outside_and_to_thread_is_inside(db):
    async def outsider():
        assert len(db) == 0
        with pytest.raises(sluicedb.ConcurrencyError):
            db.add(*rows([2], 0))

    async def main():
        task = asyncio.create_task(outsider())
        with db.transaction():
            db.add(*rows([1], 0))
            await task
            await asyncio.to_thread(db.add, *rows([3], 0))

    asyncio.run(main())
    assert db.search([0, 0]).ids == [1, 3]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_outside(folder):
    def child():
        assert len(db) == 0
        with pytest.raises(sluicedb.LockTimeoutError):
            db.add(*rows([2], 0))

    with connect(folder, timeout=0) as db:
        with db.transaction():
            db.add(*rows([1], 0))
            in_forked_child(child)
        assert len(db) == 1
