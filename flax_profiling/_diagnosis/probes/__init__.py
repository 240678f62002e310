"""What looks at the running process. A probe emits facts, and judges nothing."""
