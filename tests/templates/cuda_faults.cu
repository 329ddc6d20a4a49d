__global__ void twice(const float* x, float* y, int size) {
  int place = blockIdx.x * THREADS + threadIdx.x;
  if (!CHECKED || place < size) y[place] = 2 * x[place];
}

void launch(cudaStream_t stream, const float* x, float* y, int size) {
  static_assert(THREADS % 32 == 0, "whole warps only");
  twice<<<(size + THREADS - 1) / THREADS, THREADS, 0, stream>>>(x, y, size);
}
