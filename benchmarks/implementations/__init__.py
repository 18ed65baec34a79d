"""Stock, accel and their peers. The runner finds each `Implementation` that a module here defines."""
