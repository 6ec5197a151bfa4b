// As much of CUDA C++ as our kernels use, for g++. runtime.cpp runs the threads.
#pragma once
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(threads)

struct Index { unsigned x; };
struct Place { Index thread, block, threads; };
Place current_place();
#define threadIdx (current_place().thread)
#define blockIdx (current_place().block)
#define blockDim (current_place().threads)

void __syncthreads();
double exchange_in_warp(unsigned mask, double value, int lane_mask);
void declare_shared(void* array, unsigned long bytes);

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return T(exchange_in_warp(mask, value, lane_mask));
}
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }

// Like cuLaunchKernel, a kernel is given the address of each of its arguments.
template <typename... Parameters, std::size_t... I>
__attribute__((no_sanitize_address))  // The arguments are in none of the kernel's arrays.
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}
template <typename... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, std::index_sequence_for<Parameters...>());
}
