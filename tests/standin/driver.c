/* The two things that autograd asks of CUDA before it takes a backward pass on a CUDA tensor. */

int standin_devices = 0;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return standin_devices; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 0;
    return 0;
}
