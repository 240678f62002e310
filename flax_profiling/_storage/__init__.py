"""Reading and writing job folders."""
