"""Accuracy, speed and memory benchmarks, relative to other libraries. See README.md."""
