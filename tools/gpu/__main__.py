"""Runs the CUDA tests and the CUDA benchmark. They need only torch, numpy and numba."""

import argparse
import sys
import unittest
from unittest import mock

import torch

from tools.gpu import checks
from tools.gpu.benchmark import GpuBench


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="simulate a GPU on the CPU")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="skip torch.compile and whole runs"
    )
    parser.add_argument("--act", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.act:
        checks.act_without_cuda()
        return 0
    is_rehearsal = checks.is_rehearsal = arguments.rehearse
    if not is_rehearsal and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. --rehearse needs none.")
    torch.set_num_threads(1)
    if is_rehearsal and not arguments.peers:  # a GPU does not use the CPU compiler
        mock.patch("ringrl.accel.capture.Captured._compile", lambda _, call, __: call).start()
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(checks.OnGpu)
    passed = unittest.TextTestRunner(verbosity=2).run(tests).wasSuccessful()
    bench = GpuBench(checks.make_streams, is_rehearsal)
    is_quick = bench.measure_learners(with_compile=arguments.peers)
    if arguments.peers:
        bench.measure_runs()
    return 0 if passed and (is_quick or is_rehearsal) else 1


if __name__ == "__main__":
    sys.exit(main())
