"""Runs a module with ONNX Runtime and BLAS on one thread: python benches/one_thread.py MODULE ARGUMENTS...

Idle threads spin, so only this makes CPU times comparable. It imports nothing of ours, and runs in any environment.
"""

import os
import runpy
import sys
import time


def limit_threads():
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import onnxruntime

    original = onnxruntime.InferenceSession.__init__

    def with_one_thread(self, model, sess_options=None, *arguments, **named):
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        original(self, model, options, *arguments, **named)

    onnxruntime.InferenceSession.__init__ = with_one_thread


if __name__ == "__main__":
    limit_threads()
    time.monotonic = time.process_time  # so that a progress log has CPU seconds, however busy the machine is
    sys.path[0] = ""  # the current folder, as for `python -m`
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
