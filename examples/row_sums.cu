// One block for each row. THREADS, UNROLL and ELEMENT come from row_sums.py.

__global__ void __launch_bounds__(THREADS) sum_rows(const ELEMENT* x, ELEMENT* sums, int columns) {
  __shared__ float of_warp[THREADS / 32];
  const ELEMENT* row = x + int64_t(blockIdx.x) * columns;
  constexpr int unroll = UNROLL;
  float total = 0;
#pragma unroll unroll
  for (int column = threadIdx.x; column < columns; column += THREADS) total += float(row[column]);
  for (int distance = 16; distance; distance /= 2) total += __shfl_down_sync(~0u, total, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; ++warp) total += of_warp[warp];
    sums[blockIdx.x] = ELEMENT(total);
  }
}

void launch(cudaStream_t stream, const ELEMENT* x, ELEMENT* sums, int rows, int columns) {
  if (rows) sum_rows<<<rows, THREADS, 0, stream>>>(x, sums, columns);
}
