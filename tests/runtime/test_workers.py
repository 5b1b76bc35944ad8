"""Compiling side by side, from a server's rank that is a daemon and may be killed."""

import multiprocessing
import os
import time

import pytest

from flydsl.runtime.compiling.workers import side_by_side

pytestmark = [
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
FORKING = multiprocessing.get_context("fork")
PATIENCE = 60  # seconds


def test_a_daemon_has_workers_too():
    receiver, sender = FORKING.Pipe(duplex=False)
    rank = FORKING.Process(target=lambda: sender.send(list(side_by_side(lambda n: 1 / n, [1, 0, 2]))), daemon=True)
    rank.start()
    assert receiver.poll(PATIENCE) and receiver.recv() == [True, False, True]
    rank.join()


def test_workers_end_with_their_parent():
    receiver, sender = FORKING.Pipe(duplex=False)

    def work(item):
        sender.send(item)
        time.sleep(2 * PATIENCE)

    rank = FORKING.Process(target=lambda: list(side_by_side(work, [1, 2])), daemon=True)
    rank.start()
    sender.close()
    assert {receiver.recv(), receiver.recv()} == {1, 2}
    rank.kill()
    rank.join()
    assert receiver.poll(PATIENCE)  # the pipe ends once no process holds it
    with pytest.raises(EOFError):
        receiver.recv()
