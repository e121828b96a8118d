"""Shared support code: op registration, the kernel registry, argument checks and torch's private names."""
