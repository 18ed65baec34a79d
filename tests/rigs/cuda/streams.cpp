// Streams, events and graphs.
//
// The rules of capture are those of the CUDA Programming Guide, under "Stream Capture", and of cuda_runtime_api.h, at
// cudaStreamBeginCapture and cudaThreadExchangeStreamCaptureMode. NVIDIA does not list the "potentially unsafe" calls.
// Here they are all that allocate, free, query or wait.
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "driver.h"

using namespace rig;

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<CUgraph_st> graph;  // a replay that is still queued outlives this
};

struct Capture {
  unsigned long long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  cudaGraph_t graph = new CUgraph_st;
  bool invalidated = false, ended = false;
  std::set<cudaStream_t> unjoined;
};

struct CUstream_st {
  int gpu;
  bool is_default, blocks_default;
  std::deque<Work> queue;
  long submitted = 0, started = 0;
  std::shared_ptr<Capture> capture;
};

struct CUevent_st {
  int gpu;
  unsigned flags;
  cudaStream_t stream = nullptr;  // the rest is of its last record
  long position = 0, launches = 0;
  std::shared_ptr<Capture> capture;
};

namespace {

// Work is done at once, but on a lagging stream only when something waits for it. So a missing wait shows.
enum Lag { NO_STREAM, DEFAULT_STREAM, SIDE_STREAMS } lag;
auto& streams = *new std::deque<CUstream_st>;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  auto locked = lock();
  make_context();
  for (auto& each : streams)
    if (each.is_default && each.gpu == current_gpu) return &each;
  return &streams.emplace_back(CUstream_st{current_gpu, true, false});
}

cudaError_t invalidate(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.invalidated = true;
  return fail(error);
}

// Refuses the call if `conflicts` with any stream that is being captured.
cudaError_t require_no_stream(auto conflicts, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  auto locked = lock();
  for (auto& stream : streams)
    if (stream.capture && conflicts(stream)) return invalidate(*stream.capture, error);
  return cudaSuccess;
}

void run_until(cudaStream_t stream, long position) {
  for (auto locked = lock(); stream->started < position; locked.lock()) {
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    stream->started++;
    locked.unlock();  // the work may need Python's lock
    work();
  }
}

void submit(cudaStream_t stream, Work work) {
  auto locked = lock();
  if (auto capture = stream->capture) {
    capture->graph->nodes.push_back(std::move(work));
    if (stream != capture->origin) capture->unjoined.insert(stream);
  } else if (lag == (stream->is_default ? DEFAULT_STREAM : SIDE_STREAMS)) {
    stream->queue.push_back(std::move(work));
    stream->submitted++;
  } else {
    locked.unlock();
    work();
  }
}

// For a call that depends on all that came before it.
void submit_held(Operator* op = Operator::innermost) {
  if (!op) return;
  submit_held(op->caller);
  auto held = std::exchange(op->held, {});
  if (!op->kernel.empty()) return;  // it may read what that kernel was to write
  for (auto& [stream, work] : held) submit(stream, std::move(work));
}

cudaError_t report_fault() { return kernel_fault ? fail(kernel_fault.exchange(cudaSuccess)) : cudaSuccess; }

}  // namespace

namespace rig {

thread_local Operator* Operator::innermost;
std::atomic<long> launches_so_far;
std::atomic<cudaError_t> kernel_fault;

int gpu_of(cudaStream_t stream) { return resolve(stream)->gpu; }
bool is_captured(cudaStream_t stream) { return resolve(stream)->capture != nullptr; }

cudaError_t require_usable(cudaStream_t stream) {
  stream = resolve(stream);
  if (stream->capture && stream->capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (!stream->is_default) return cudaSuccess;
  auto waits_for = [&](CUstream_st& other) { return other.blocks_default && other.gpu == stream->gpu; };
  return require_no_stream(waits_for, cudaErrorStreamCaptureImplicit);
}

cudaError_t require_no_capture() {
  RETURN_IF_ERROR(initialize());
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return require_no_stream([](CUstream_st& stream) {
    auto mode = stream.capture->mode;
    if (stream.capture->thread == std::this_thread::get_id()) return mode != cudaStreamCaptureModeRelaxed;
    return mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  });
}

void enqueue(cudaStream_t stream, Work work) {
  if (Operator::innermost) Operator::innermost->held.emplace_back(resolve(stream), std::move(work));
  else submit(resolve(stream), std::move(work));
}

void finish(cudaStream_t stream) {
  submit_held();
  run_until(resolve(stream), resolve(stream)->submitted);
}

void finish_all() {
  for (size_t i = 0; i < streams.size(); i++) finish(&streams[i]);
}

}  // namespace rig

extern "C" {

void rig_lag(Lag which) {
  finish_all();
  lag = which;
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_ERROR(initialize());
  make_context();
  count("syncs");
  RETURN_IF_ERROR(require_no_stream([](CUstream_st& stream) { return stream.gpu == current_gpu; }));
  finish_all();
  return report_fault();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  auto locked = lock();
  *stream = &streams.emplace_back(CUstream_st{current_gpu, false, !(flags & cudaStreamNonBlocking)});
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (auto capture = resolve(stream)->capture) return invalidate(*capture);
  RETURN_IF_ERROR(require_usable(stream) ?: require_no_capture());
  finish(stream);
  return report_fault();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count("syncs");
  return cudaStreamQuery(stream);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  RETURN_IF_ERROR(require_usable(stream));
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_gpu, flags};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  stream = resolve(stream);
  RETURN_IF_ERROR(require_usable(stream));
  if (event->gpu != stream->gpu) return fail(cudaErrorInvalidResourceHandle);
  submit_held();
  *event = {event->gpu, event->flags, stream, stream->submitted, launches_so_far++, stream->capture};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capture) return invalidate(*event->capture, cudaErrorCapturedEvent);
  RETURN_IF_ERROR(require_no_capture());
  return event->stream && event->stream->started < event->position ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count("syncs");
  if (event->stream) run_until(event->stream, event->position);
  return cudaEventQuery(event) ?: report_fault();
}

// No time passes here. Code that races kernels needs an answer, so each launch counts as a millisecond.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  bool untimed = (start->flags | end->flags) & cudaEventDisableTiming;
  if (untimed || !start->stream || !end->stream) return fail(cudaErrorInvalidResourceHandle);
  *milliseconds = end->launches - start->launches;
  return cudaEventQuery(start) ?: cudaEventQuery(end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  stream = resolve(stream);
  RETURN_IF_ERROR(require_usable(stream));
  if (!event->stream) return cudaSuccess;
  submit_held();
  if (auto capture = event->capture) {  // which draws the stream into that capture, or joins the event's stream
    if (capture->ended) return fail(cudaErrorCapturedEvent);
    if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    if (stream->is_default) return invalidate(*capture, cudaErrorStreamCaptureImplicit);
    if (stream->capture && stream->capture != capture) {
      invalidate(*stream->capture);
      return invalidate(*capture, cudaErrorStreamCaptureMerge);
    }
    stream->capture = capture;
    if (capture->unjoined.erase(event->stream) && stream != capture->origin) capture->unjoined.insert(stream);
    return cudaSuccess;
  }
  if (stream->capture && !(flags & cudaEventWaitExternal))
    return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
  if (event->stream != stream)
    submit(stream, [other = event->stream, position = event->position] { run_until(other, position); });
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures;
  auto locked = lock();
  stream = resolve(stream);
  if (stream->is_default) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  stream->capture = std::make_shared<Capture>(++captures, stream, mode);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  auto locked = lock();
  auto capture = resolve(stream)->capture;
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState);
  if (stream != capture->origin) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id())
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread);
  for (auto& each : streams)
    if (each.capture == capture) each.capture = nullptr;
  capture->ended = true;
  if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (!capture->unjoined.empty()) return fail(cudaErrorStreamCaptureUnjoined);
  *graph = capture->graph;
  count("captures");
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  RETURN_IF_ERROR(initialize());
  *status = cudaStreamCaptureStatusNone;
  if (auto capture = resolve(stream)->capture) {
    *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
  }
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  *nodes = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  RETURN_IF_ERROR(require_no_capture());
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (auto capture = resolve(stream)->capture) return invalidate(*capture);
  RETURN_IF_ERROR(require_usable(stream));
  count("replays");
  enqueue(stream, [graph = executable->graph] {
    for (auto& node : graph->nodes) node();
  });
  return report_fault();
}
}
