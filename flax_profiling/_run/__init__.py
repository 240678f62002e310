"""`Run` and `Trainer`: recording what a loop does, and controlling where it starts and stops."""
