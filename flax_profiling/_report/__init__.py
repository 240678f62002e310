"""The HTML report of a job, and its compact form for notebooks."""
