"""Checks that an adapter matches its framework and implements the protocol. See docs/adapters.md."""

from ede_conformance.suite import Check, Result, checks, parametrize, reproduce, run

__all__ = ["Check", "Result", "checks", "parametrize", "reproduce", "run"]
