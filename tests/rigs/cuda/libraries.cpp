// As much of cuBLAS and cuDNN as PyTorch's host code calls. A matmul, or the execution of a plan, is one launch.
#include <cstring>

#include "driver.h"

namespace {

constexpr int FAILED = 1;

struct Handle {
  cudaStream_t stream = nullptr;
};

int create_handle(Handle** handle) {
  *handle = new Handle;
  return rig::require_no_capture() ? FAILED : 0;  // the real ones allocate
}

int create_descriptor(void** descriptor) {
  static char shared_by_all;
  *descriptor = &shared_by_all;
  return 0;
}

int set_stream(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int get_default_mode(Handle*, int* mode) { return *mode = 0; }
int launch(cudaStream_t stream, const char* name) { return rig::launch(stream, name) ? FAILED : 0; }

}  // namespace

#define LAUNCHES(name) int name(Handle* handle) { return launch(handle->stream, #name); }
#define CREATES(name) int name(void** descriptor) { return create_descriptor(descriptor); }
#define SUCCEEDS(name) int name() { return 0; }

extern "C" {

int cublasCreate_v2(Handle** handle) { return create_handle(handle); }
int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return set_stream(handle, stream); }
int cublasGetMathMode(Handle* handle, int* mode) { return get_default_mode(handle, mode); }
int cublasGetPointerMode_v2(Handle* handle, int* mode) { return get_default_mode(handle, mode); }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasStrsm_v2)
LAUNCHES(cublasStrsmBatched)

CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* found) {
  memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t, which needs no workspace
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, cudaStream_t stream) {
  return launch(stream, "cublasLtMatmul");
}

int cudnnCreate(Handle** handle) { return create_handle(handle); }
int cudnnSetStream(Handle* handle, cudaStream_t stream) { return set_stream(handle, stream); }
int cudnnBackendCreateDescriptor(int, void** descriptor) { return create_descriptor(descriptor); }
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
LAUNCHES(cudnnBackendExecute)

int cudnnGetStream(Handle* handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return 0;
}

// Every heuristic finds one engine. Its numbers are 0, and its lists of notes and knobs are empty.
int cudnnBackendGetAttribute(void*, int name, int type, int64_t room, int64_t* found, void* values) {
  constexpr int TYPE_INT64 = 3, TYPE_INT32 = 23;
  constexpr int HEURISTIC_RESULTS = 202, ENGINE_OF_CONFIGURATION = 300, ENGINE_COUNT = 802;
  int bytes = type == TYPE_INT64 ? 8 : type == TYPE_INT32 ? 4 : 0;
  if (found) *found = bytes || name == HEURISTIC_RESULTS || name == ENGINE_OF_CONFIGURATION;
  if (room && values) memset(values, 0, bytes);
  if (name == ENGINE_COUNT) *(int64_t*)values = 64;  // on Blackwell, heads of 256 ask for an engine by its number
  return 0;
}
}
