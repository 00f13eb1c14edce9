"""The machine, and how work is compiled and laid out on it."""
