"""Public reports for which no rule was changed. One that leads to a change moves to the tuned."""
