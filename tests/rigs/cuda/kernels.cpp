// Launches. No binary runs: operators.cpp gives the values of PyTorch's kernels, and triton_kernels.py of Triton's.
#include <dlfcn.h>

#include <array>
#include <cstring>
#include <map>
#include <stdexcept>

#include "driver.h"

using namespace rig;

struct CUmod_st {
  int gpu;
};

struct CUfunc_st {
  std::string name;
  int gpu;
  unsigned shared_bytes = 48 << 10;  // which it may use
  bool is_triton = false;
  std::vector<int> parameter_bytes;
};

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local std::vector<Configuration> configurations;
auto& names = *new std::map<const void*, const char*>;

// Takes 8 bytes for each argument. It checks them, and with `run` interprets the kernel. Returns whether it failed.
int (*interpret)(CUfunction kernel, const unsigned* grid, const char* arguments, int gpu, int run);

cudaError_t begin_launch(cudaStream_t stream, dim3 grid, dim3 block) {
  RETURN_IF_ERROR(require_usable(stream));
  if (gpu_of(stream) != current_gpu) return fail(cudaErrorInvalidResourceHandle);
  long threads = (long)block.x * block.y * block.z;
  bool is_empty = !threads || !grid.x || !grid.y || !grid.z;
  if (is_empty || threads > 1024 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    return fail(cudaErrorInvalidConfiguration);
  count(is_captured(stream) ? "captured launches" : "launches");
  launches_so_far++;
  return cudaSuccess;
}

cudaError_t launch_triton(cudaStream_t stream, CUfunction kernel, dim3 grid, dim3 block, void** arguments) {
  RETURN_IF_ERROR(begin_launch(stream, grid, block));
  std::string bytes(8 * kernel->parameter_bytes.size(), 0);
  for (size_t i = 0; i < kernel->parameter_bytes.size(); i++)
    memcpy(&bytes[8 * i], arguments[i], kernel->parameter_bytes[i]);
  std::array<unsigned, 3> programs{grid.x, grid.y, grid.z};
  if (interpret(kernel, programs.data(), bytes.data(), kernel->gpu, false)) return cudaErrorIllegalAddress;
  count(kernel->name);
  enqueue(stream, [=] {
    if (interpret(kernel, programs.data(), bytes.data(), kernel->gpu, true)) kernel_fault = cudaErrorLaunchFailure;
  });
  return kernel_fault.exchange(cudaSuccess);
}

std::string name_of(const void* function) {
  auto locked = lock();
  return names.contains(function) ? names[function] : "an unregistered kernel";
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

cudaError_t rig::launch(cudaStream_t stream, const std::string& kernel, dim3 grid, dim3 block) {
  RETURN_IF_ERROR(begin_launch(stream, grid, block));
  if (auto op = Operator::innermost) {
    op->kernel = kernel;
    op->threads = (long)grid.x * grid.y * grid.z * block.x * block.y * block.z;
  } else if (kernel.find("spin_kernel") == kernel.npos) {  // torch.cuda._sleep writes nothing
    throw std::logic_error("the CUDA rig has no values for " + kernel + ", which no ATen operator launched");
  }
  return cudaSuccess;
}

extern "C" {

void rig_interpret_with(decltype(interpret) callback) { interpret = callback; }

void rig_declare_triton_kernel(CUfunction kernel, int parameters, const int* parameter_bytes) {
  kernel->is_triton = true;
  kernel->parameter_bytes.assign(parameter_bytes, parameter_bytes + parameters);
}

// What nvcc makes of a library's kernels, and of each <<<...>>>.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  auto locked = lock();
  names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  auto& last = configurations.back();
  std::tie(*grid, *block, *shared_bytes, *stream) = std::tie(last.grid, last.block, last.shared_bytes, last.stream);
  configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream) {
  if (shared > (size_t)most_shared_bytes()) return fail(cudaErrorInvalidValue);
  return launch(stream, name_of(kernel), grid, block);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  return cudaLaunchKernel(kernel, how->gridDim, how->blockDim, nullptr, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  found->ptxVersion = found->binaryVersion = SM == 89 ? 86 : SM;  // PyTorch has no binaries for sm_89 itself
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute which, int value) {
  bool too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > most_shared_bytes();
  return too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// The driver API, for the kernels that Triton and PyTorch compile while they run.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new CUmod_st{current_gpu};
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  *kernel = new CUfunc_st{name, module->gpu};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute which, int value) {
  // Triton tries an attribute of later drivers first, and raises its shared memory only if that is refused.
  if (which >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > most_shared_bytes()) return CUDA_ERROR_INVALID_VALUE;
  kernel->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void**) {
  if (kernel->gpu != current_gpu) return CUDA_ERROR_INVALID_HANDLE;
  if (shared_bytes > kernel->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  bool interpreted = kernel->is_triton && !Operator::innermost;  // PyTorch has some operators in Triton
  cudaError_t earlier = cudaGetLastError();
  cudaError_t error =
      interpreted ? launch_triton(stream, kernel, grid, block, arguments) : launch(stream, kernel->name, grid, block);
  fail(earlier);  // the driver's errors are not the runtime's last error
  return (CUresult)error;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void** arguments, void**) {
  return cuLaunchKernel(kernel, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX, how->blockDimY,
                        how->blockDimZ, how->sharedMemBytes, how->hStream, arguments, nullptr);
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)unsupported;
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return (cudaError_t)cuGetProcAddress(name, function, version, 0, (CUdriverProcAddressQueryResult*)status);
}
}
