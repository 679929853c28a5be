"""Steps the machine and looks inside it: `debug` and `record_array`."""
