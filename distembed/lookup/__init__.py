"""Runs a collection's lookups under any plan. docs/architecture.md follows an id through these files."""
