"""What a step reports, from arrays on the device to numbers and media."""
