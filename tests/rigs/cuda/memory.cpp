// Device memory, pinned memory and copies. PyTorch's own caching allocators sit on top.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <stdexcept>

#include "driver.h"

using namespace rig;

namespace {

constexpr int PINNED = -1, PAGEABLE = -2;
constexpr size_t HUGE_PAGE = 2 << 20;

struct Block {
  size_t bytes;
  int place;  // a GPU's index, or PINNED
};
auto& blocks = *new std::map<const char*, Block>;
auto& bytes_used = *new std::map<int, size_t>;

int place_of(const void* pointer) {
  auto locked = lock();
  auto after = blocks.upper_bound((const char*)pointer);
  if (after == blocks.begin()) return PAGEABLE;
  auto& [start, block] = *std::prev(after);
  return pointer < start + block.bytes ? block.place : PAGEABLE;
}

void remember(void* start, Block block) {
  auto locked = lock();
  blocks[(char*)start] = block;
  bytes_used[block.place] += block.bytes;
}

// Releasing memory waits for the whole device.
cudaError_t forget(void* start, size_t* bytes) {
  RETURN_IF_ERROR(require_no_capture());
  finish_all();
  auto locked = lock();
  auto block = blocks.extract((char*)start);
  if (!block) return fail(cudaErrorInvalidValue);
  bytes_used[block.mapped().place] -= *bytes = block.mapped().bytes;
  return cudaSuccess;
}

void require_values_for_the_host() {
  for (auto op = Operator::innermost; op; op = op->caller)
    if (!op->kernel.empty()) throw std::logic_error(op->name + " reads its own kernel's result: add it to ON_THE_HOST");
}

}  // namespace

extern "C" {

int rig_place_of(void* pointer) { return place_of(pointer); }

cudaError_t cudaMalloc(void** start, size_t bytes) {
  RETURN_IF_ERROR(require_no_capture());
  make_context();
  auto locked = lock();
  if (bytes_used[current_gpu] + bytes > MEMORY_BYTES) return fail(cudaErrorMemoryAllocation);
  static uintptr_t unused = TO_HOST;  // no address is given out twice, so a stale pointer faults
  *start = (void*)unused;
  unused += (bytes / HUGE_PAGE + 2) * HUGE_PAGE;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  if (mmap(on_host(*start), bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
    return fail(cudaErrorMemoryAllocation);
  if (!DRY && bytes <= HUGE_PAGE) memset(on_host(*start), 0xff, bytes);  // NaN, for code that counts on zeros
  remember(*start, {bytes, current_gpu});
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  if (!start) return require_no_capture();
  size_t bytes;
  RETURN_IF_ERROR(forget(start, &bytes));
  munmap(on_host(start), bytes);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  RETURN_IF_ERROR(require_no_capture());
  remember(start, {bytes, PINNED});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  size_t bytes;
  return forget(start, &bytes);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  return cudaHostRegister(*start = valloc(bytes + 1), bytes, flags);
}

cudaError_t cudaFreeHost(void* start) {
  RETURN_IF_ERROR(cudaHostUnregister(start));
  free(start);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  make_context();
  auto locked = lock();
  *total = MEMORY_BYTES;
  *free = MEMORY_BYTES - bytes_used[current_gpu];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  if (int place = place_of(pointer); place != PAGEABLE) {
    found->type = place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = std::max(place, 0);
    found->devicePointer = (void*)pointer;
  }
  return cudaSuccess;
}

// Triton asks for a tensor's address on the device, and so refuses one in pageable memory.
CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)address = pointer;
  return place_of((void*)pointer) == PAGEABLE ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  RETURN_IF_ERROR(require_usable(stream));
  int target = place_of(to), source = place_of(from);
  if (target < 0) require_values_for_the_host();
  count(target < 0 ? "copies to host" : source < 0 ? "copies to device" : "copies on device");
  if (DRY && bytes > DRY_BYTES && target >= 0) return cudaSuccess;
  enqueue(stream, [=] { memmove(on_host(to), on_host(from), bytes); });
  // With pageable memory, the call returns only when the host's buffer is done with.
  if ((target == PAGEABLE || source == PAGEABLE) && !is_captured(stream)) finish(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return require_no_capture() ?: cudaMemcpyAsync(to, from, bytes, kind, nullptr) ?: cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  RETURN_IF_ERROR(require_usable(stream));
  if (!DRY || bytes <= DRY_BYTES) enqueue(stream, [=] { memset(on_host(start), value, bytes); });
  return cudaSuccess;
}
}
