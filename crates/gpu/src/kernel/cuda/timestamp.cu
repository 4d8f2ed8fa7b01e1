// Does nothing but wait. Its timestamp closes the last interval of a profile.

#include "common/pdl.cuh"

KERNEL(THREADS, 1) {
    pdl_wait_and_trigger(args.batch);
}
