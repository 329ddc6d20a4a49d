// One CUTLASS 3 GEMM for sm_90a: out = a @ w.T, summed in float32. cutlass_matmul.py gives the constants.
// With TRANSPOSE it has swapped the operands, and `out` is stored by columns.

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string_view>

// Only what Hopper needs: the usual umbrella headers bring in every other architecture.
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>
// Instructions of widths such as 208. CUTLASS's own switch for them also reads the sparse ones, for twice the time.
#if (TILE_N & (TILE_N - 1)) && TILE_N != 96 && TILE_N != 192
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/atom/mma_traits_sm90_gmma_ext.hpp>
#endif

#define PASTE_INSTRUCTION(n, types) cute::SM90::GMMA::MMA_64x##n##x16_F32##types##_SS
#define INSTRUCTION(n, types) PASTE_INSTRUCTION(n, types)

namespace {

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using cute::Int;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using std::conditional_t;

constexpr bool pingpong = std::string_view(SCHEDULE) == "pingpong";
constexpr bool stream_k = std::string_view(SCHEDULER) == "stream_k";
constexpr bool split_k = std::string_view(SCHEDULER) == "split_k";
static_assert(pingpong || std::string_view(SCHEDULE) == "cooperative", "SCHEDULE is pingpong or cooperative");
static_assert(stream_k || split_k || std::string_view(SCHEDULER) == "persistent",
              "SCHEDULER is persistent, stream_k or split_k");

using Element = conditional_t<BFLOAT16, cutlass::bfloat16_t, cutlass::half_t>;
using Stored = conditional_t<split_k, float, Element>;  // each split of K stores its own sums
using Tile = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using Cluster = cute::Shape<Int<CLUSTER_M>, Int<CLUSTER_N>, Int<1>>;
using OutLayout = conditional_t<TRANSPOSE, ColumnMajor, RowMajor>;

// No source matrix and no scale: the sums are rounded and stored by TMA.
using Rounded = epilogue::fusion::Sm90EVT<
    epilogue::fusion::Sm90Compute<epilogue::thread::Identity, Stored, float, cutlass::FloatRoundStyle::round_to_nearest>,
    epilogue::fusion::Sm90AccFetch>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto,
    float, float, void, OutLayout, 8, Stored, OutLayout, 8,
    conditional_t<pingpong, epilogue::TmaWarpSpecialized, epilogue::TmaWarpSpecializedCooperative>,
    Rounded>::CollectiveOp;

// The builder chooses everything but the instruction, which is as wide as the tile.
using AllThatFit = gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Built = gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    Element, conditional_t<A_ALONG_K, RowMajor, ColumnMajor>, 8,
    Element, conditional_t<W_ALONG_K, ColumnMajor, RowMajor>, 8,
    float, Tile, Cluster, conditional_t<STAGES == 0, AllThatFit, gemm::collective::StageCount<STAGES>>,
    conditional_t<pingpong, gemm::KernelTmaWarpSpecializedPingpong, gemm::KernelTmaWarpSpecializedCooperative>>;
using Instruction = conditional_t<BFLOAT16, INSTRUCTION(TILE_N, BF16BF16)<Built::GmmaMajorA, Built::GmmaMajorB>,
                                  INSTRUCTION(TILE_N, F16F16)<Built::GmmaMajorA, Built::GmmaMajorB>>;
template <bool by_rows>
using Strides = conditional_t<by_rows, cute::Stride<int64_t, Int<1>, int64_t>, cute::Stride<Int<1>, int64_t, int64_t>>;
using Mainloop = gemm::collective::CollectiveMma<
    Built::DispatchPolicy, Tile, Element, Strides<A_ALONG_K>, Element, Strides<W_ALONG_K>,
    decltype(cute::make_tiled_mma(Instruction{}, Built::AtomLayoutMNK{})),
    Built::GmemTiledCopyA, Built::SmemLayoutAtomA, void, cute::identity,
    Built::GmemTiledCopyB, Built::SmemLayoutAtomB, void, cute::identity>;

using Gemm = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                         conditional_t<stream_k, gemm::StreamKScheduler, gemm::PersistentScheduler>>;

// The first lines of each row of both operands, in each split of K.
struct Heads {
  const Element *a, *w;
  int64_t a_pitch, w_pitch, split_length;
  unsigned a_rows, rows, lines_log2, count;
};
constexpr int line_length = 128 / sizeof(Element);
constexpr int64_t most_lines = 1 << 16;  // 8 MiB; more would hold up the loads that are needed first

// Memory would idle while the first warp group sets up barriers and descriptors, so the others start it early.
__device__ void prefetch(const Heads& heads) {
  unsigned blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x, warp = threadIdx.x / 32;
  if (warp < 4) return;
  unsigned first = ((warp - 4) * blocks + block) * 32 + threadIdx.x % 32;
#pragma unroll 1
  for (unsigned item = first; item < heads.count; item += blocks * (Gemm::MaxThreadsPerBlock - 128)) {
    unsigned row = item >> heads.lines_log2, line = item - (row << heads.lines_log2), split = 0;
    if constexpr (split_k) split = row / heads.rows, row %= heads.rows;
    auto start = row < heads.a_rows ? heads.a + row * heads.a_pitch : heads.w + (row - heads.a_rows) * heads.w_pitch;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(start + split * heads.split_length + line * line_length));
  }
}

__global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    multiply(__grid_constant__ const Heads heads, __grid_constant__ const Gemm::Params params) {
#ifdef __CUDA_ARCH__  // nvcc reads the file once for each side, and neither should expand the other's templates
  extern __shared__ __align__(1024) char shared[];
  prefetch(heads);
  if constexpr (split_k) asm volatile("griddepcontrol.launch_dependents;");  // hides the launch of add_splits
  Gemm()(params, shared);
#endif
}

// Four elements a thread, added in a fixed order.
__global__ void add_splits(const float4* splits, cutlass::AlignedArray<Element, 4>* out, int64_t size, int count) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  int64_t place = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (place >= size) return;
  float4 total = {};
#pragma unroll 8
  for (int split = 0; split < count; ++split) {
    float4 part = __ldcg(splits + split * size + place);
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  cutlass::AlignedArray<Element, 4> rounded;
  rounded[0] = Element(total.x), rounded[1] = Element(total.y);
  rounded[2] = Element(total.z), rounded[3] = Element(total.w);
  out[place] = rounded;
}

// The splits of K are the batches of one GEMM.
template <bool by_rows>
Strides<by_rows> strides(int64_t pitch, int64_t batch_pitch) {
  if constexpr (by_rows) return cute::make_stride(pitch, Int<1>{}, batch_pitch);
  else return cute::make_stride(Int<1>{}, pitch, batch_pitch);
}

template <class Options>
void set_order(Options& options, bool along_m, int swizzle) {
  using Order = decltype(options.raster_order);
  options.raster_order = along_m ? Order::AlongM : Order::AlongN;
  options.max_swizzle_size = swizzle;
  if constexpr (stream_k) options.decomposition_mode = decltype(options.decomposition_mode)::StreamK;
}

}  // namespace

#define DYNAMIC_SHARED_BYTES Gemm::SharedStorageSize

// Pitches are multiples of 8 elements, and so is K / splits. `prefetch_bytes` is rounded down to a power of two.
void launch(cudaStream_t stream, const Element* a, int64_t a_pitch, const Element* w, int64_t w_pitch, Element* out,
            int64_t out_pitch, int M, int N, int K, int splits, bool along_m, int swizzle, int prefetch_bytes, int sms,
            void* workspace, int64_t workspace_bytes) {
#ifndef __CUDA_ARCH__
  Gemm::Arguments arguments{};
  int64_t size = (TRANSPOSE ? N : M) * out_pitch, step = splits > 1 ? K / splits : 0;
  arguments.mode = gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {M, N, K / splits, splits};
  arguments.mainloop.ptr_A = a;
  arguments.mainloop.dA = strides<A_ALONG_K>(a_pitch, A_ALONG_K ? step : step * a_pitch);
  arguments.mainloop.ptr_B = w;
  arguments.mainloop.dB = strides<W_ALONG_K>(w_pitch, W_ALONG_K ? step : step * w_pitch);
  arguments.epilogue.ptr_D = static_cast<Stored*>(split_k ? workspace : out);
  arguments.epilogue.dD = strides<!TRANSPOSE>(out_pitch, splits > 1 ? size : 0);
  arguments.hw_info.sm_count = sms;
  arguments.hw_info.max_active_clusters = sms / (CLUSTER_M * CLUSTER_N);
  set_order(arguments.scheduler, along_m, swizzle);

  int64_t needed = split_k ? splits * size * sizeof(float) : Gemm::get_workspace_size(arguments);
  if (needed > workspace_bytes) throw std::length_error("the workspace is too small");
  // Stream-K's locks are cleared on the stream, so a graph's replay clears them too.
  if (Gemm::initialize_workspace(arguments, workspace, stream) != cutlass::Status::kSuccess)
    throw std::runtime_error("cannot clear the workspace");
  Gemm::Params params = Gemm::to_underlying_arguments(arguments, workspace);

  unsigned a_rows = A_ALONG_K ? M : 0;
  Heads heads{a, w, a_pitch, w_pitch, step, a_rows, a_rows + (W_ALONG_K ? N : 0), 0, 0};
  if (int lines = std::min(prefetch_bytes / 128, K / splits / line_length); lines > 0) {
    heads.lines_log2 = std::ilogb(lines);
    heads.count = std::min(int64_t(heads.rows) * splits << heads.lines_log2, most_lines);
  }

  if (cudaFuncSetAttribute(multiply, cudaFuncAttributeMaxDynamicSharedMemorySize, DYNAMIC_SHARED_BYTES)) return;
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {CLUSTER_M, CLUSTER_N, 1};
  cudaLaunchConfig_t how{Gemm::get_grid_shape(params), Gemm::get_block_shape(), DYNAMIC_SHARED_BYTES, stream,
                         &attribute, CLUSTER_M * CLUSTER_N > 1};
  void* pointers[] = {&heads, &params};
  if (cudaLaunchKernelExC(&how, reinterpret_cast<const void*>(multiply), pointers)) return;

  if constexpr (split_k) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    how = {dim3((size / 4 + 255) / 256), dim3(256), 0, stream, &attribute, 1};
    cudaLaunchKernelEx(&how, add_splits, static_cast<const float4*>(workspace),
                       reinterpret_cast<cutlass::AlignedArray<Element, 4>*>(out), size / 4, splits);
  }
#endif
}
