"""The operators inside other libraries."""
