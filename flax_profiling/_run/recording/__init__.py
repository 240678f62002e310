"""The clock, steps, spans and findings, on their way to the log."""
