/* The kernels that no epilogue changes. */
#include "kernels/cuda/gather.cuh"
#include "kernels/cuda/select.cuh"
#include "kernels/cuda/tuner.cuh"
