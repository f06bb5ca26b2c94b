"""Gives the simulated device to the processes of seetune's that compute."""

import sys

if {"seetune", "seetune.inference.reloading"} & set(sys.orig_argv[1:4]):
    import simulated_cuda

    simulated_cuda.install()
