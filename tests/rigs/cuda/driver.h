// What the parts of the stand-in driver share, and what it offers to operators.cpp.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#define RETURN_IF_ERROR(call) \
  if (cudaError_t error = (call)) return error

namespace rig {

// device.cpp
extern const int SM, GPUS;
extern const bool DRY;
constexpr size_t MEMORY_BYTES = 80ul << 30;
extern thread_local int current_gpu;
std::unique_lock<std::recursive_mutex> lock();  // for every table
cudaError_t fail(cudaError_t error);            // keeps it for cudaGetLastError
cudaError_t initialize();
void make_context();
int most_shared_bytes();
void count(const std::string& event);

// memory.cpp. A device address is not mapped, so the host faults on it. Its bytes lie TO_HOST higher.
constexpr uintptr_t TO_HOST = 1ul << 44;
constexpr size_t DRY_BYTES = 1 << 20;  // a dry run writes nothing larger, so that the pages are never made
template <class T>
T* on_host(T* address) {
  return (uintptr_t)address / TO_HOST == 1 ? (T*)((uintptr_t)address + TO_HOST) : address;
}

// streams.cpp
using Work = std::function<void()>;
cudaError_t require_usable(cudaStream_t stream);
cudaError_t require_no_capture();  // for the calls that NVIDIA terms "potentially unsafe"
bool is_captured(cudaStream_t stream);
int gpu_of(cudaStream_t stream);
void enqueue(cudaStream_t stream, Work work);
void finish(cudaStream_t stream);
void finish_all();
extern std::atomic<long> launches_so_far;     // which is all the clock that events have
extern std::atomic<cudaError_t> kernel_fault;  // reported by the next launch or synchronisation

// An ATen operator while its host code runs on this thread. It holds back the work of the operators that it calls:
// if it launches a kernel of its own too, that work is dropped, and the CPU computes the whole operator.
struct Operator {
  static thread_local Operator* innermost;
  Operator* caller = innermost;
  const std::string& name;
  std::vector<std::pair<cudaStream_t, Work>> held;
  std::string kernel;  // the last that it launched itself, if any
  long threads = 0;    // in that launch

  explicit Operator(const std::string& name) : name(name) { innermost = this; }
  ~Operator() { innermost = caller; }
};

// kernels.cpp
cudaError_t launch(cudaStream_t stream, const std::string& kernel, dim3 grid = 1, dim3 block = 1);

}  // namespace rig
