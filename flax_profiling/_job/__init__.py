"""A stored job: its log, and what is worked out from that."""
