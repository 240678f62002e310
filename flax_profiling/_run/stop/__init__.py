"""Whether, where and how a run ends."""
