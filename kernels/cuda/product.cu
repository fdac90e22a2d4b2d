/* The kernels that multiply and finish. Built twice: as machine code, and, with LINKED_EPILOGUE, as LTO-IR
 * for a matrix's epilogue to be inlined into. A kernel that a target cannot run is absent from it. */

#include "kernels/cuda/resident.cuh"
#include "kernels/cuda/tile.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/warpgroup.cuh"
#endif
