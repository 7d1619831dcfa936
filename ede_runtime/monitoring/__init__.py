"""Audits early-exit decisions against exact ones, and detects drift."""
