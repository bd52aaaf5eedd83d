"""The benchmarks are scripts; this file only lets the tests import them before any installed package."""
