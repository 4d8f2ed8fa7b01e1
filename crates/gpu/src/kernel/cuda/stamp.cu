// Does nothing: its time stamp closes the last interval of a profile.

KERNEL(THREADS, 1) { await_inputs(a.batch); }
