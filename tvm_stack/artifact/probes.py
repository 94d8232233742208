"""The functions that a CPU library holds for measuring a machine's ceilings, with no compiler at hand."""

READ_PROBE, FLOAT_PROBE, INT8_PROBE = "probe_read", "probe_f32", "probe_int8"
READ_WORDS = 32  # one iteration reads so many 4-byte words of a stream
PROBE_ROW = 32  # words of a task's result
