"""Runs the blocks of a program that NumPy evaluates in order, each as far as its next grid barrier."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

import numpy as np


def take_turns(kernel, blocks, fly):
    """Each block has a thread, but only the one whose turn it is runs."""
    turns = [Semaphore(0) for _ in range(blocks)]
    paused = Semaphore(0)
    running = list(range(blocks))

    def grid_barrier():
        own = turns[fly.block]
        paused.release()
        own.acquire()

    def run(block):
        turns[block].acquire()
        try:
            with np.errstate(all="ignore"):
                kernel()
        finally:
            running.remove(block)
            paused.release()

    fly.grid_barrier = grid_barrier
    with ThreadPoolExecutor(blocks) as pool:
        outcomes = [pool.submit(run, block) for block in range(blocks)]
        for block in itertools.takewhile(lambda _: running, itertools.cycle(range(blocks))):
            if block in running:
                fly.block = block
                turns[block].release()
                paused.acquire()
    for outcome in outcomes:
        outcome.result()
