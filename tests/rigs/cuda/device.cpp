// The GPUs and their properties, contexts, errors, and the tally of what the driver was asked to do.
#include <unistd.h>

#include <cstdio>
#include <map>
#include <utility>

#include "driver.h"

namespace rig {

static int setting(const char* variable, int usual) { return getenv(variable) ? atoi(getenv(variable)) : usual; }

const int SM = setting("RIG_SM", 90), GPUS = setting("RIG_GPUS", 1);
const bool DRY = setting("RIG_DRY", 0);
thread_local int current_gpu;

struct Architecture {
  int processors, threads_per_processor, shared_kib;
};
// Those of a T4, an A100, an A10, an RTX 4090, an H100 and a B200.
static const Architecture GPU = std::map<int, Architecture>{
    {75, {40, 1024, 64}},  {80, {108, 2048, 163}}, {86, {72, 1536, 99}},
    {89, {128, 1536, 99}}, {90, {132, 2048, 227}}, {100, {148, 2048, 227}},
}.at(SM);

static thread_local cudaError_t last_error;
static std::vector<bool>& has_context = *new std::vector<bool>(GPUS);  // tables are never freed: PyTorch outlives them
static auto& tally = *new std::map<std::string, long>;

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

static int visible_gpus() {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  return chosen && (!*chosen || *chosen == '-') ? 0 : GPUS;
}

cudaError_t initialize() {
  static const pid_t first_user = getpid();
  if (getpid() != first_user) return fail(cudaErrorInitializationError);  // CUDA does not survive a fork
  return visible_gpus() ? cudaSuccess : fail(cudaErrorNoDevice);
}

void make_context() {
  auto locked = lock();
  has_context[current_gpu] = true;
}

int most_shared_bytes() { return GPU.shared_kib << 10; }

void count(const std::string& event) {
  auto locked = lock();
  tally[event]++;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return SM / 10;
    case cudaDevAttrComputeCapabilityMinor: return SM % 10;
    case cudaDevAttrMultiProcessorCount: return GPU.processors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return GPU.threads_per_processor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return GPU.threads_per_processor / 64;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return most_shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return most_shared_bytes() + (SM < 80 ? 0 : 1024);
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrL2CacheSize: return 4 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrMemoryPoolsSupported: return 1;
    case cudaDevAttrClusterLaunch: return SM >= 90;
    default: return 0;
  }
}

static cudaDeviceProp properties(int gpu) {
  cudaDeviceProp p{};
  snprintf(p.name, sizeof p.name, "stand-in for an sm_%d GPU", SM);
  p.pciBusID = p.uuid.bytes[0] = gpu + 1;
  p.totalGlobalMem = MEMORY_BYTES;
  p.major = attribute(cudaDevAttrComputeCapabilityMajor);
  p.minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p.regsPerBlock = p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p.unifiedAddressing = p.cooperativeLaunch = 1;
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return p;
}

// A context is its GPU's index plus one, so that it is not null.
static CUcontext context_of(int gpu) { return (CUcontext)(gpu + 1L); }

// Most queries are answered so.
template <class T, class Value>
static cudaError_t give(T* out, Value value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace rig

using namespace rig;

extern "C" {

long rig_count(const char* event) {
  auto locked = lock();
  return tally[event];
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int gpu) { return initialize() ?: give(out, properties(gpu)); }
cudaError_t cudaGetDevice(int* gpu) { return initialize() ?: give(gpu, current_gpu); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* gpus) {
  *gpus = visible_gpus();
  return initialize();
}

cudaError_t cudaSetDevice(int gpu) {
  RETURN_IF_ERROR(initialize());
  if (gpu < 0 || gpu >= GPUS) return fail(cudaErrorInvalidDevice);
  current_gpu = gpu;
  make_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int room, int gpu) {
  snprintf(id, room, "0000:%02x:00.0", gpu + 1);
  return cudaSuccess;
}

// The driver API, which Triton uses. Its attributes and errors have the runtime's numbers.
CUresult cuInit(unsigned) { return (CUresult)initialize(); }
CUresult cuDriverGetVersion(int* version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGet(CUdevice* gpu, int index) { return (CUresult)give(gpu, index); }
CUresult cuDeviceGetCount(int* gpus) { return (CUresult)cudaGetDeviceCount(gpus); }
CUresult cuCtxGetDevice(CUdevice* gpu) { return (CUresult)give(gpu, current_gpu); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return (CUresult)give(value, attribute(which));
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return (CUresult)give(text, cudaGetErrorString((cudaError_t)error));  // the real runtime's
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return (CUresult)give(context, has_context[current_gpu] ? context_of(current_gpu) : nullptr);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return context ? (CUresult)cudaSetDevice((long)context - 1) : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  has_context[gpu] = true;
  return (CUresult)give(context, context_of(gpu));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* active) {
  *flags = 0;
  return (CUresult)give(active, (bool)has_context[gpu]);
}

// PyTorch counts GPUs by NVML, which leaves the process able to fork.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* gpus) { return give(gpus, GPUS); }
}
