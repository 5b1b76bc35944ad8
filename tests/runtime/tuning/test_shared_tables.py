"""Who may write a table, and what writing leaves of its owners, mode and links."""

import concurrent.futures
import os
import resource
import tempfile
from pathlib import Path

import pytest

from flydsl.runtime.tuning import tables
from flydsl.runtime.tuning.variants import Key

FIRST_USER = 61001
SECOND_USER = 61002
TEAM = 61000

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def table():
    """Other users cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder, "tuned.csv")


def add(path, tokens):
    tables.write_row(path, tables.Row("test::kept", "gpu", Key("sm_90", (), tokens), {"n": "1"}))


def counts(path):
    return sorted(row.key.tokens for row in tables.read_table(path))


def succeeds(action):
    """In a child process."""
    child = os.fork()
    if not child:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def adds_as(user, path, tokens):
    def action():
        os.setgroups([TEAM])
        os.setgid(user)
        os.setuid(user)
        add(path, tokens)

    return succeeds(action)


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode


def test_a_read_only_table_is_left_alone(table):
    add(table, 1)
    table.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*tuned\.csv"):
        add(table, 2)
    assert counts(table) == [1]


@needs_root
def test_another_users_table_is_not_replaced_through_its_folder(table):
    add(table, 1)
    table.chmod(0o644)
    assert not adds_as(SECOND_USER, table, 2) and counts(table) == [1]


@needs_root
@pytest.mark.parametrize("folder_mode", [0o777, 0o1777, 0o755], ids=oct)
def test_users_take_turns_at_a_table_that_their_group_may_write(table, folder_mode):
    add(table, 1)
    os.chown(table, FIRST_USER, TEAM)
    table.chmod(0o660)
    table.parent.chmod(folder_mode)
    before = access(table)
    assert adds_as(FIRST_USER, table, 2) and adds_as(SECOND_USER, table, 3) and adds_as(FIRST_USER, table, 4)
    add(table, 5)
    assert counts(table) == [1, 2, 3, 4, 5] and access(table) == before
    assert list(table.parent.iterdir()) == [table]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_writers_through_a_link_lose_no_row(table, link):
    add(table, 1)
    names = table, table.with_name("link.csv")
    link(*names)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tokens: add(names[tokens % 2], tokens), range(2, 20)))
    assert counts(names[0]) == counts(names[1]) == list(range(1, 20))


def test_a_write_in_place_that_runs_out_of_room_leaves_the_old_table(table):
    add(table, 1)
    os.link(table, table.with_name("link.csv"))
    before = table.read_bytes()

    def action():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5,) * 2)
        with pytest.raises(OSError, match="File too large"):
            add(table, 2)

    assert succeeds(action) and table.read_bytes() == before
