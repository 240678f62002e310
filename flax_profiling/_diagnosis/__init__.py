"""Probes measure and emit facts, rules judge those, and the answer ranks what they found."""
