"""Worker threads that wait for jobs in compiled code, and so never take the GIL.

Callers and workers share a *board*, an int64 array with a row for the pool, one for each job that can be open at once,
and one for each worker. A job is the address of a compiled function and that of its arguments. Its caller posts it
with a ticket for each worker that it wants, and starts on the work. The first thread to run out of work withdraws the
tickets that are left, so the caller waits only for workers that took one, and a late worker never sees the arguments.

An idle worker spins briefly and then sleeps on a lock of CPython's, which is portable and needs no GIL. A caller wakes
a few sleepers, and each of those wakes a few more.
"""

import threading
import time
from contextlib import suppress

import numpy as np
from llvmlite import ir

from sluicedb.core.arrays import Array
from sluicedb.core.cgroups import usable_cores
from sluicedb.host.buffers import INT64, empty_aligned
from sluicedb.host.codegen import ArrayAccess, Builder, Int64, call, emitter, i8, i32, i64
from sluicedb.host.intrinsics import pause
from sluicedb.host.jit import Integer, helper, kernel

MAX_JOBS = 32  # a further caller works alone
MAX_WORKERS = 1024
FAN_OUT = 4  # the most sleepers that one thread wakes, at a system call each
CALIBRATION_SPINS = 500
ROW_WORDS = 16  # two cache lines, because some processors fetch them in pairs

POOL, FIRST_JOB, FIRST_WORKER = 0, 1, 1 + MAX_JOBS  # the rows of the board
# The pool's columns: the workers that have started, those that are awake without a job, and how long a thread spins.
STARTED, IDLE, SPINS = range(3)
# The columns of a job. TICKETS is positive while a worker may join, and PENDING counts threads and unused tickets.
LOCK, TAKEN, FUNCTION, FRAME, TICKETS, PENDING, TOTAL = range(7)
ASLEEP = 1  # a worker has this column and LOCK

SHARE = ir.FunctionType(i64, [i64, i64])  # a job's function takes its arguments' address and the thread's number


@emitter
def _read(builder: Builder, board: ArrayAccess, row: Int64, column: Int64) -> Int64:
    return builder.load_atomic(board.at(i64, row, column), "seq_cst", 8)


@emitter
def _add(builder: Builder, board: ArrayAccess, row: Int64, column: Int64, step: Int64) -> Int64:
    return builder.atomic_rmw("add", board.at(i64, row, column), step, "seq_cst")


@emitter
def _swap(builder: Builder, board: ArrayAccess, row: Int64, column: Int64, value: Int64) -> Int64:
    return builder.atomic_rmw("xchg", board.at(i64, row, column), value, "seq_cst")


@emitter
def _new_lock(builder: Builder) -> Int64:
    return builder.ptrtoint(call(builder, "PyThread_allocate_lock", i8.as_pointer()), i64)


@emitter
def _acquire(builder: Builder, lock: Int64) -> None:
    call(builder, "PyThread_acquire_lock", i32, builder.inttoptr(lock, i8.as_pointer()), i32(1))


@emitter
def _release(builder: Builder, lock: Int64) -> None:
    call(builder, "PyThread_release_lock", ir.VoidType(), builder.inttoptr(lock, i8.as_pointer()))


@emitter
def _call(builder: Builder, function: Int64, frame: Int64, thread: Int64) -> Int64:
    return builder.call(builder.inttoptr(function, SHARE.as_pointer()), [frame, thread])


@helper
def _has_lock(board: Array, row: Integer) -> bool:
    """Give a row a lock if it has none. The lock is kept held, so acquiring it sleeps until another thread releases."""
    if not board[row, LOCK]:
        board[row, LOCK] = _new_lock()
        if not board[row, LOCK]:
            return False
        _acquire(board[row, LOCK])
    return True


@helper
def _tickets(board: Array) -> int:
    """How many more workers the open jobs want."""
    wanted = 0
    for job in range(FIRST_JOB, FIRST_WORKER):
        tickets = _read(board, job, TICKETS)
        wanted += tickets if tickets > 0 else 0
    return wanted


@helper
def _wake(board: Array) -> None:
    """Wake a few sleepers, if there are more tickets than idle workers."""
    woken = 0
    for worker in range(FIRST_WORKER, FIRST_WORKER + _read(board, POOL, STARTED)):
        if worker < len(board) and _read(board, worker, ASLEEP):
            if woken == FAN_OUT or _tickets(board) <= _read(board, POOL, IDLE):
                break
            if _swap(board, worker, ASLEEP, 0):
                _add(board, POOL, IDLE, 1)
                _release(board[worker, LOCK])
                woken += 1


@helper
def _work(board: Array, job: Integer, thread: Integer) -> None:
    """Do one thread's share of a job. No work is left after that, so withdraw the unused tickets."""
    _wake(board)
    _add(board, job, TOTAL, _call(board[job, FUNCTION], board[job, FRAME], thread))
    unused = _swap(board, job, TICKETS, 0)
    if unused > 0:
        _add(board, job, PENDING, -unused)


@helper
def share(board: Array, function: int, frame: int, threads: int) -> int:
    """Call `function(frame, thread)` on this thread, which is number 0, and on up to `threads - 1` workers.

    Returns the sum of the results.
    """
    for job in range(FIRST_JOB, FIRST_WORKER if threads > 1 else FIRST_JOB):
        if not _swap(board, job, TAKEN, 1) and _has_lock(board, job):
            board[job, FUNCTION], board[job, FRAME] = function, frame
            board[job, PENDING], board[job, TOTAL] = threads, 0
            _swap(board, job, TICKETS, threads - 1)
            _work(board, job, np.int64(0))
            for _ in range(board[POOL, SPINS]):
                if _read(board, job, PENDING) == 1:
                    break
                pause()
            if _add(board, job, PENDING, -1) > 1:
                _acquire(board[job, LOCK])  # the last worker releases it
            total: int = _read(board, job, TOTAL)
            _swap(board, job, TAKEN, 0)
            return total
    alone: int = _call(function, frame, 0)
    return alone


@helper
def _spin(board: Array, spins: Integer) -> bool:
    """Wait a little for a ticket, and return whether there is one."""
    for _ in range(spins):
        if _tickets(board):
            return True
        pause()
    return False


@kernel
def _serve(board: Array, trial_spins: int) -> None:
    """Be a worker, for ever. With `trial_spins`, only spin that many times, to be timed."""
    if trial_spins:
        _spin(board, trial_spins)
        return
    me = FIRST_WORKER + _add(board, POOL, STARTED, 1)
    if me >= len(board) or not _has_lock(board, me):
        return
    _add(board, POOL, IDLE, 1)
    while board[me, LOCK]:  # always true; Numba cannot compile a loop that has no exit
        for job in range(FIRST_JOB, FIRST_WORKER):
            thread = _add(board, job, TICKETS, -1) if _read(board, job, TICKETS) > 0 else 0
            if thread > 0:
                _add(board, POOL, IDLE, -1)
                _work(board, job, thread)
                _add(board, POOL, IDLE, 1)
                if _add(board, job, PENDING, -1) == 1:
                    _release(board[job, LOCK])
        if not _spin(board, board[POOL, SPINS]):
            _swap(board, me, ASLEEP, 1)
            _add(board, POOL, IDLE, -1)
            # A caller that has just posted may have counted this worker as idle, so look once more.
            if _tickets(board) and _swap(board, me, ASLEEP, 0):
                _add(board, POOL, IDLE, 1)
            else:
                _acquire(board[me, LOCK])


def _new_board() -> Array:
    board = empty_aligned((FIRST_WORKER + MAX_WORKERS, ROW_WORDS), INT64)
    board.fill(0)
    return board


class Pool:
    """The workers and their board. It takes no lock that Ctrl-C, a signal handler or a fork could find held."""

    def __init__(self) -> None:
        self._spin_ns, self._cores = 0.0, usable_cores()
        self.reset()

    def reset(self) -> None:
        """Forget all workers and jobs, as a forked child must."""
        self.board, self._size = _new_board(), 0

    def grow(self, count: int, spin_ns: float) -> int:
        """Start workers until there are `count`, and return `count` or, if some could not start, how many there are.

        From now on a thread spins for `spin_ns` before it sleeps, unless it could be keeping another from a core.
        """
        if not self._spin_ns:  # this also compiles the workers' kernel, which they must not be doing during a fork
            self._spin_ns = min(_time_spins(_new_board()) for _ in range(4))
        if self._size < count:
            with suppress(RuntimeError):  # no thread can start, as at exit
                while self._size < min(count, MAX_WORKERS):
                    threading.Thread(target=_serve, args=(self.board, 0), name="sluicedb", daemon=True).start()
                    self._size += 1
        self.board[POOL, SPINS] = int(spin_ns / self._spin_ns) if count < self._cores else 0
        return min(self._size, count)


def _time_spins(board: Array) -> float:
    """The nanoseconds that one spin takes, which differ tenfold between processors."""
    start = time.perf_counter_ns()
    _serve(board, CALIBRATION_SPINS)
    return max(1, (time.perf_counter_ns() - start) / CALIBRATION_SPINS)
