"""Pure functions of event logs and traces."""
