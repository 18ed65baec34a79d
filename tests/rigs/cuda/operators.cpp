// Values for ATen's CUDA kernels. The real one runs first, with its checks, allocations and launches. If it launched
// anything, a formula is queued in its place: the CPU's kernel, or `rig::<name>`, on the same bytes.
//
// This is in C++ so that it holds on every thread, and no dispatch mode sees it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "driver.h"

extern "C" {  // Python's, whose headers need not be installed
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);
}

namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// While one exists, autograd, autocast, modes and the profiler see nothing of this thread.
class Unobserved {
  using Functions = at::impl::PythonTorchFunctionTLS;
  using Modes = c10::impl::TorchDispatchModeTLS;
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set, c10::default_excluded_set | c10::python_ks};
  c10::InferenceMode no_autograd;
  at::DisableRecordFunctionGuard no_profiler;
  at::impl::TorchFunctionDisabledState functions = Functions::get_disabled_state();
  Modes modes = Modes::get_state();

 public:
  Unobserved() {
    Functions::set_disabled_state(at::impl::ALL_DISABLED);
    Modes::set_state({});
  }
  ~Unobserved() {
    Functions::set_disabled_state(functions);
    Modes::set_state(modes);
  }
};

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (auto& tensor : tensors_in(value.toListRef())) found.push_back(tensor);
  }
  return found;
}

c10::DeviceIndex gpu_of(const Stack& values) {
  for (auto& tensor : tensors_in(values))
    if (tensor.is_cuda()) return tensor.get_device();
  return rig::current_gpu;
}

// As a kernel has its arguments: a GPU's tensor by an address that keeps nothing alive, and a scalar by value.
IValue on_host(const IValue& value) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (auto& item : value.toListRef()) list.push_back(on_host(item));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  auto& tensor = value.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  if (!tensor.is_cuda()) return tensor.dim() ? tensor : tensor.clone();
  auto alias = at::from_blob(rig::on_host((void*)tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                             at::TensorOptions(tensor.dtype()));
  alias._set_neg(tensor.is_neg());
  alias._set_conj(tensor.is_conj());
  return alias;
}

// A formula leaves a result unwritten by giving no tensor, or an empty one.
void write(c10::ArrayRef<IValue> results, c10::ArrayRef<IValue> values) {
  for (size_t i = 0; i < results.size(); i++) {
    if (results[i].isTensorList()) write(results[i].toListRef(), values[i].toListRef());
    if (!results[i].isTensor() || !values[i].isTensor()) continue;
    auto &result = results[i].toTensor(), &value = values[i].toTensor();
    if (result.defined() && value.defined() && result.numel() && value.numel() && !result.is_same(value))
      result.copy_(value.reshape(result.sizes()));
  }
}

// A dry run computes what steers a model, such as positions and masks, and no activations.
bool is_left_out(const Stack& arguments, const Stack& results) {
  if (!rig::DRY) return false;
  for (auto* values : {&arguments, &results})
    for (auto& tensor : tensors_in(*values))
      if (tensor.numel() > (tensor.is_floating_point() ? 1 << 14 : 1 << 26)) return true;
  return false;
}

// What is left out counts as zeros, and so as equal.
void write_blanks(const std::string& op, const Stack& results) {
  for (auto& tensor : tensors_in(results)) {
    if (op == "aten::eq") tensor.fill_(true);
    else if (tensor.nbytes() <= rig::DRY_BYTES || tensor.scalar_type() == at::kLong) tensor.zero_();  // as indices
  }
}

// CUDA's index_select and index_add pass an expanded int32 index to gather and scatter_add, which the CPU's misread.
void widen_index(const c10::FunctionSchema& schema, Stack& arguments) {
  auto place = schema.argumentIndexWithName("index");
  if (place && arguments[*place].isTensor()) arguments[*place] = arguments[*place].toTensor().to(at::kLong);
}

// The random kernel whose formula is running. dropout.py has the same fields.
struct Draw {
  uint64_t seed, offset, threads;
  const char* kernel;
};
thread_local Draw draw;

// What the next kernel will draw from. Under capture that is two addresses, which each replay fills.
at::PhiloxCudaState philox_for(const Stack& arguments) {
  std::optional<at::Generator> given;
  for (auto& argument : arguments)
    if (argument.isGenerator()) given = argument.toGenerator();
  auto& usual = at::cuda::detail::getDefaultCUDAGenerator(gpu_of(arguments));
  return at::get_generator_or_default<at::CUDAGeneratorImpl>(given, usual)->philox_cuda_state(0);
}

std::pair<uint64_t, uint64_t> seed_and_offset(const at::PhiloxCudaState& philox) {
  if (!philox.captured_) return {philox.seed_.val, philox.offset_.val};
  return {*rig::on_host(philox.seed_.ptr), *rig::on_host(philox.offset_.ptr) + philox.offset_intragraph_};
}

// Only dropout draws a GPU's very numbers. Any other formula gets a CPU generator that follows from the GPU's state.
void seed_generator(const c10::FunctionSchema& schema, Stack& arguments) {
  if (auto index = schema.argumentIndexWithName("generator"))
    arguments[*index] = at::detail::createCPUGenerator(c10::get_hash(draw.seed, draw.offset));
}

// One thread's operator at a time. Held work uses temporaries that are free again, which another could be given.
std::unique_lock<std::recursive_mutex> take_turn() {
  static auto& mutex = *new std::recursive_mutex;
  std::unique_lock turn(mutex, std::try_to_lock);
  if (turn) return turn;
  void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;  // the other thread's formula may need it
  turn.lock();
  if (python) PyEval_RestoreThread(python);
  return turn;
}

struct WithValues : c10::OperatorKernel {
  c10::SafeKernelFunction real;
  c10::OperatorHandle formula;
  bool is_random;

  WithValues(c10::SafeKernelFunction real, c10::OperatorHandle formula, bool is_random)
      : real(std::move(real)), formula(formula), is_random(is_random) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto turn = take_turn();
    Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
    auto philox = is_random ? philox_for(arguments) : at::PhiloxCudaState();
    auto [held, kernel, threads] = [&] {
      rig::Operator running(op.schema().name());
      real.callBoxed(op, keys, stack);
      return std::tuple(std::move(running.held), running.kernel, running.threads);
    }();
    // A dry run leaves out most Triton kernels, whose results would be whatever the memory held.
    bool is_blank = rig::DRY && op.schema().name().starts_with("aten::empty");
    if (kernel.empty() && !is_blank) {
      for (auto& [stream, work] : held) rig::enqueue(stream, std::move(work));
      return;
    }

    Stack results(stack->end() - op.schema().returns().size(), stack->end());
    auto stream = c10::cuda::getCurrentCUDAStream(gpu_of(results.empty() ? arguments : results)).stream();
    Unobserved unobserved;
    for (auto* values : {&arguments, &results})
      for (auto& value : *values) value = on_host(value);
    rig::enqueue(stream, [this, arguments, results, philox, is_blank, kernel = kernel, threads = threads] {
      Unobserved unobserved;
      if (is_blank || is_left_out(arguments, results)) return write_blanks(formula.schema().name(), results);
      Stack values = arguments;
      widen_index(formula.schema(), values);
      if (is_random) {
        auto [seed, offset] = seed_and_offset(philox);
        draw = {seed, offset, (uint64_t)threads, kernel.c_str()};
        seed_generator(formula.schema(), values);
      }
      formula.callBoxed(values);
      write(results, values);
    });
  }
};

}  // namespace

extern "C" {

Draw* rig_draw() { return &draw; }

void rig_give_values(const char* space, const char* name, const char* overload, bool is_random) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findSchemaOrThrow((std::string(space) + "::" + name).c_str(), overload);
  auto formula = dispatcher.findSchema({"rig::" + std::string(name), overload}).value_or(op);
  auto real = op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA);
  auto kernel = std::make_unique<WithValues>(real, formula, is_random);
  library.impl(c10::toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}
}
