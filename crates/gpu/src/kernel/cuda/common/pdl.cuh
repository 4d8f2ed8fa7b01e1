// Programmatic dependent launch (PDL). From SM 9.0 on, a kernel starts while the one before it still runs. Until its
// PDL wait, it may read only weights, the batch metadata, and what earlier steps wrote. On older architectures the wait
// and the trigger do nothing, because the kernel before has already ended.
//
// The first block of every kernel must reach a PDL wait. That a kernel has ended then implies that all before it have.

#include "common/prelude.cuh"

// Once every block has triggered or ended, the next kernel's blocks are placed, each on the emptiest SM. A trigger
// before the previous kernel has ended may pile them up on the SMs that it leaves first, which helps only short
// kernels.
INLINE void pdl_trigger() {
#if SM_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if SM_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// When profiling, the grid's first thread notes the time.
INLINE void write_timestamp(const Batch& batch) {
    if (batch.timestamp && (blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.x) == 0) {
        u64 now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
        *batch.timestamp = now;
    }
}

// Waits until the kernel's inputs are ready. The caller triggers later.
INLINE void pdl_wait(const Batch& batch) {
    wait_for_previous_kernel();
    write_timestamp(batch);
}

// Waits until the kernel's inputs are ready, and lets the next kernel start.
INLINE void pdl_wait_and_trigger(const Batch& batch) {
    wait_for_previous_kernel();
    pdl_trigger();
    write_timestamp(batch);
}
