// Launches kernels, and knows the GPU that runs them. A process uses one kind of GPU.
#include <mutex>

#include "common/common.cuh"

static __global__ void probe() {}

// Asks the loaded code, not the GPU: a newer one runs the PTX for 8.0.
bool runs_hopper_code() {
  static const bool answer = [] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return attributes.ptxVersion == 90;
  }();
  return answer;
}

static int64_t attribute(cudaDeviceAttr which) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

int num_sms() {
  static const int answer = attribute(cudaDevAttrMultiProcessorCount);
  return answer;
}

// The memory transfers on both edges of its clock.
int memory_bytes_per_cycle() {
  static const int answer = 2 * attribute(cudaDevAttrMemoryClockRate) *
                            attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 / attribute(cudaDevAttrClockRate);
  return answer;
}

void launch_kernel(const void* kernel, Tensor where, Launch how, void** arguments) {
  if (how.grid.x == 0) return;
  // A kernel's limit on shared memory is the process's, so no other thread may lower it before our launch.
  static std::mutex launching;
  std::lock_guard alone(launching);
  if (how.shared_bytes > 32 * 1024)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, how.shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {how.grid, how.block, size_t(how.shared_bytes)};
  config.stream = cudaStream_t(TVMFFIEnvGetStream(kDLCUDA, where.device().device_id));
  config.attrs = attributes;
  if (how.pdl && runs_hopper_code()) {
    // An SM divides its memory anew only when it is idle, so a small kernel that took most
    // of it as L1 cache would keep the next GEMM out.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(how.cluster), 1, 1};
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

static int64_t source_digest() { return SOURCE_DIGEST; }

EXPORT(runs_hopper_code);
EXPORT(num_sms);
EXPORT(source_digest);
