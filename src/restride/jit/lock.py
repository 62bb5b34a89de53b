"""The lock around everything that a forked child must not inherit half done.

That is each call into llvmlite, whose own lock has no fork handler, and the lazy imports that lead to one.
"""

import os
import threading

compile_lock = threading.RLock()

os.register_at_fork(
    before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
)
