/* The kernels for tables. docs/search-method.md describes a search. */
#include "kernels/cuda/search/filters.cuh"
#include "kernels/cuda/search/plain.cuh"
#include "kernels/cuda/search/refine.cuh"
#include "kernels/cuda/search/screen.cuh"
#include "kernels/cuda/search/write.cuh"
