// Launches a lambda over items, or over the packs of rows. No function here launches an empty grid,
// which CUDA refuses. All use only the grid's first axis, because the others end at 65,535 blocks.
#pragma once

#include <algorithm>

#include "ffi/cuda/call.h"
#include "ffi/cuda/kernels/pack.cuh"

namespace embag::cuda {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;

// These kernels wait on memory, so the more threads an SM holds, the better. Each is compiled for a
// number of resident threads, which caps a thread's share of the SM's 65,536 registers. The choices
// come from nvcc 13.0's report for sm_90, and a test checks that none makes a kernel spill.
inline constexpr int kThreadsAt40Registers = 1536;
inline constexpr int kThreadsAt48Registers = 1280;
inline constexpr int kThreadsAt64Registers = 1024;

// sm_75 holds no more than 1,024 threads, and on sm_80 a higher bound makes the float32 sum spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr int kMostResident = 1024;
#else
inline constexpr int kMostResident = 1536;
#endif
template <int kResident>
inline constexpr int kResidentBlocks = std::min(kResident, kMostResident) / kBlockThreads;

EMBAG_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
template <typename T>
EMBAG_INLINE T Min(T a, T b) {
  return a < b ? a : b;
}

template <typename... Parameters, typename... Arguments>
void Launch(const Call& call, int64_t blocks, dim3 block, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("a call must fit 2^31 - 1 blocks of threads");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = block;
  config.stream = call.stream();
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

// Cuts a row's packs into equal tiles of at most `most`, with a thread for each pack of a tile.
struct Tiles {
  unsigned packs;
  unsigned count;
  unsigned threads;

  Tiles(int64_t row_packs, int most)
      : packs(row_packs), count(CeilDiv(packs, most)), threads(CeilDiv(packs, count)) {}

  // Neighbouring blocks take the tiles of the same rows. Work numbers those groups of blocks, and
  // ThreadPack is this thread's pack, which in the last tile may lie past the row's end.
  EMBAG_DEVICE uint32_t Work() const { return blockIdx.x / count; }
  EMBAG_DEVICE uint32_t ThreadPack() const { return blockIdx.x % count * threads + threadIdx.x; }
};

// __grid_constant__ lets a function's captures be indexed without a copy in local memory.
template <int kResident, typename F>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kResident>)
    EachKernel(const __grid_constant__ F f, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (i < count) f(i);
}

template <int kResident, typename F>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kResident>)
    PackKernel(const __grid_constant__ F f, uint32_t rows, Tiles tiles) {
  const uint32_t row = tiles.Work() * blockDim.y + threadIdx.y, pack = tiles.ThreadPack();
  if (row < rows && pack < tiles.packs) f(row, pack);
}

// Calls f(i) for each i below `count`, on each of `team` threads: a power of two, up to a warp.
template <int kResident = kThreadsAt40Registers, typename F>
void ForEach(const Call& call, int64_t count, F f, int team = 1) {
  const dim3 block(team, kBlockThreads / team);
  Launch(call, CeilDiv(count, block.y), block, EachKernel<kResident, F>, f, count);
}

// Calls f(row, pack) on a thread each. Neighbouring threads take neighbouring packs, and narrow
// rows share a warp. There are at most kMaxIds rows.
template <int kResident = kThreadsAt40Registers, typename F>
void ForEachPack(const Call& call, int64_t rows, int64_t packs, F f) {
  if (packs == 0) return;
  const Tiles tiles(packs, kBlockThreads);
  const dim3 block(tiles.threads, kBlockThreads / tiles.threads);
  Launch(call, CeilDiv(rows, block.y) * tiles.count, block, PackKernel<kResident, F>, f,
         static_cast<uint32_t>(rows), tiles);
}

}  // namespace embag::cuda
