"""The event log: its layout, its writer and its reader."""
