// Does nothing: its time stamp closes the last interval of a profile.

struct Args { Frame frame; };

KERNEL(THREADS, 1) { await_inputs(a.frame); }
