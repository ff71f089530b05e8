"""The threads for requests do the things that keep a library's pool from replacing them."""

import subprocess
import sys


def run(program):
    program = f"import os, time\nfrom shardmill.storage.threads import submit\n{program}"
    return subprocess.run([sys.executable, "-c", program], timeout=60).returncode


def test_a_stalled_request_does_not_hold_up_the_exit():
    assert run("stalled = submit(time.sleep, 600)\nwhile not stalled.running(): pass") == 0


def test_the_user_may_still_choose_a_start_method():
    program = "submit(int).result()\nimport multiprocessing as mp\nmp.set_start_method('spawn')"
    assert run(program) == 0


def test_a_forked_child_gets_threads_of_its_own():
    program = """
submit(int).result()
time.sleep(0.05)  # the thread is idle now, so a child that counted on it would start none
if os.fork() == 0:
    os._exit(submit(int, "7").result(30))
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(program) == 7
