// Facts about this library, and about the GPU that runs it. A process uses one kind of GPU.
#include <tvm/ffi/string.h>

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

int num_sms() {
  static const int answer = [] {
    int device, count;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    return count;
  }();
  return answer;
}

static tvm::ffi::String source_digest() { return SOURCE_DIGEST; }

EXPORT(runs_hopper_code);
EXPORT(num_sms);
EXPORT(source_digest);
