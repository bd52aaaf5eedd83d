"""Runs a collection's lookups under any plan.

Follow an id through `batch` (read and checked), `route` (sent to its owner, as `layout` says), `owner`
(looked up) and `merge` (brought back and added). `exchange` strings these together; `local` is the short cut
for whole tables in one process.
"""
