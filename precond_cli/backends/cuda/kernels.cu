// W = inv(cholesky(A)) for n <= SIDE * TILE, with one block of SIDE x SIDE threads per matrix.
// Each thread keeps a cyclic TILE x TILE share of the lower triangle in registers. Eliminating in
// place leaves inv(unit lower factor) below the diagonal. A and W share their strides, and W's
// upper triangle is not written. A pivot that is not positive gives NaN or infinity.
template <typename T, int SIDE, int TILE>
__global__ void __launch_bounds__(SIDE* SIDE)
    leaf_inverse_factor(const T* A, T* W, int n, long long row_stride, long long stride) {
  __shared__ T lines[2][SIDE * TILE], pivots[SIDE * TILE];
  A += blockIdx.x * stride;
  W += blockIdx.x * stride;
  const int tx = threadIdx.x % SIDE, ty = threadIdx.x / SIDE;
  T a[TILE][TILE];
#pragma unroll
  for (int p = 0; p < TILE; p++)
#pragma unroll
    for (int q = 0; q <= p; q++) {
      const int i = ty + SIDE * p, j = tx + SIDE * q;
      a[p][q] = i < n && j <= i ? A[i * row_stride + j] : T(0);
    }
#pragma unroll
  for (int band = 0; band < TILE; band++) {
#pragma unroll 1
    for (int step = 0; step < min(SIDE, n - SIDE * band); step++) {
      // The line is row k left of the diagonal, then a one, then column k below the diagonal.
      const int k = SIDE * band + step;
      T* line = lines[step % 2];  // Two buffers, so one barrier per step is enough.
      if (ty == step) {
#pragma unroll
        for (int q = 0; q <= band; q++)
          if (q < band || tx < step) line[tx + SIDE * q] = a[band][q];
        if (tx == step) line[k] = 1, pivots[k] = a[band][band];
      }
      if (tx == step) {
#pragma unroll
        for (int p = band; p < TILE; p++)
          if (p > band || ty > step) line[ty + SIDE * p] = a[p][band], a[p][band] = 0;
      }
      __syncthreads();
      const T reciprocal = 1 / pivots[k];
#pragma unroll
      for (int p = band; p < TILE; p++) {
        const T f = p > band || ty > step ? line[ty + SIDE * p] * reciprocal : T(0);
#pragma unroll
        for (int q = 0; q <= p; q++) a[p][q] -= f * line[tx + SIDE * q];
      }
    }
  }
#pragma unroll
  for (int p = 0; p < TILE; p++) {
    const int i = ty + SIDE * p;
    if (i >= n) continue;
    const T s = rsqrt(pivots[i]);
#pragma unroll
    for (int q = 0; q <= p; q++) {
      const int j = tx + SIDE * q;
      if (j <= i) W[i * row_stride + j] = j < i ? a[p][q] * s : s;
    }
  }
}

__device__ long long thread_index() { return blockIdx.x * (long long)blockDim.x + threadIdx.x; }

// CuPy compiles with -ftz=true, under which a cast would flush a subnormal float to zero.
__device__ double widened(double x) { return x; }
__device__ double widened(float x) {
  double y;
  asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x));
  return y;
}
__device__ void store(double& y, double x) { y = x; }
__device__ void store(float& y, double x) { asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x)); }

// Four neighbours per thread, so that enough loads are in flight to fill the memory bus.
template <typename T>
struct alignas(4 * sizeof(T)) Quad { T at[4]; };

// out = in, with each row times its factor if there are factors. Both arrays are aligned as Quads.
template <typename In, typename Out>
__global__ void scale_rows(const In* in, const double* factor, Out* out, long long size,
                           long long cols) {
  const long long first = 4 * thread_index();
  if (first + 4 > size) {
    for (long long e = first; e < size; e++)
      store(out[e], widened(in[e]) * (factor ? factor[e / cols] : 1.0));
    return;
  }
  const Quad<In> x = *(const Quad<In>*)(in + first);
  Quad<Out> y;
  long long row = factor ? first / cols : 0, col = first - row * cols;
#pragma unroll
  for (int e = 0; e < 4; e++) {
    store(y.at[e], widened(x.at[e]) * (factor ? factor[row] : 1.0));
    if (++col == cols) col = 0, row++;
  }
  *(Quad<Out>*)(out + first) = y;
}

// dots = (r.r, r.y, y.y), each of length `rows`. A row is shared by `lanes` threads, a power of
// two: a part of a warp for a short row, and up to a block for a long one.
template <typename T>
__global__ void row_dots(const T* R, const T* Y, double* dots, long long rows, long long cols,
                         int lanes) {
  __shared__ double of_warp[3][32];
  const long long n = thread_index() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1), warp = threadIdx.x / 32;
  T sums[3] = {0, 0, 0};
  if (n < rows) {
#pragma unroll 4
    for (long long j = n * cols + lane; j < (n + 1) * cols; j += lanes) {
      const T r = R[j], y = Y[j];
      sums[0] += r * r, sums[1] += r * y, sums[2] += y * y;
    }
  }
#pragma unroll
  for (int s = 0; s < 3; s++) {
    for (int offset = min(lanes, 32) / 2; offset; offset /= 2)
      sums[s] += __shfl_xor_sync(~0u, sums[s], offset);
    if (threadIdx.x % 32 == 0) of_warp[s][warp] = sums[s];
  }
  if (lanes > 32) __syncthreads();
  if (n >= rows || lane != 0) return;
#pragma unroll
  for (int s = 0; s < 3; s++) {
    double sum = sums[s];
    for (int w = 1; w < lanes / 32; w++) sum += of_warp[s][warp + w];
    dots[s * rows + n] = sum;
  }
}
