"""The TIR templates of our ops, and schedules for all other ops."""
