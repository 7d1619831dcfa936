"""Chooses an early-exit plan and certifies its flip rate on validation rows."""
