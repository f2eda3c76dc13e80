"""Workarounds for defects in other libraries. No code outside this package patches a library."""
