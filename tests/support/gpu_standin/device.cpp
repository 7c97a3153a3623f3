// A "cuda" device for a CPU build of torch. Kernels are the CPU's, run at once on a host view of the same bytes.
// This file decides nothing: it tells `model` (checks.py) about each allocation, operator, event and wait.
#include <pybind11/pybind11.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace py = pybind11;
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Storage, c10::Stream;

namespace {

constexpr uintptr_t TAG = uintptr_t{1} << 54;  // Set in device addresses, so that host code that follows one crashes.
constexpr int DEVICES = 8;

py::handle model;
std::atomic<bool> copies_in_flight;
std::atomic<int64_t> last_stream;
auto& served = *new std::unordered_set<std::string>;
auto& generators = *new std::vector<at::Generator>;
thread_local DeviceIndex current;
thread_local int64_t current_stream[DEVICES];
thread_local bool in_kernel;

uintptr_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
void* on_host(const void* pointer) { return reinterpret_cast<void*>(number(pointer) & ~TAG); }
DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }
int64_t key(Stream stream) { return stream.id() * DEVICES + stream.device_index(); }
int64_t current_key() { return current_stream[current] * DEVICES + current; }

template <class... Args>
bool tell(const char* what, Args... args) {
  if (!Py_IsInitialized()) return false;
  py::gil_scoped_acquire gil;
  py::error_scope pending;  // Memory is also freed while an exception unwinds.
  return py::bool_(model.attr(what)(args...));
}

template <bool pinned>
struct Allocator final : c10::Allocator {
  static void release(void* pointer) {
    tell(pinned ? "free_pinned" : "free", number(pointer));
    std::free(on_host(pointer));
  }
  c10::DataPtr allocate(size_t size) override {
    Device device = pinned ? Device(c10::kCPU) : Device(c10::kCUDA, current);
    if (!size) return {nullptr, device};
    std::unique_ptr<void, decltype(&std::free)> bytes(std::aligned_alloc(512, (size + 511) / 512 * 512), std::free);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes, "CUDA out of memory.");
    uintptr_t address = number(bytes.get()) | (pinned ? 0 : TAG);
    TORCH_CHECK_WITH(OutOfMemoryError, tell(pinned ? "pin" : "allocate", address, size, current_key()),
                     "CUDA out of memory. Tried to allocate ", size, " bytes.");
    std::memset(bytes.release(), 0xFF, size);  // NaN in every float type.
    return {reinterpret_cast<void*>(address), reinterpret_cast<void*>(address), release, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(on_host(to), on_host(from), size); }
};
Allocator<false> device_memory;
Allocator<true> pinned_memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static py::handle clock(void* event) { return static_cast<PyObject*>(event); }
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "CUDA error: invalid device ordinal");
    current = index_of(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    return setDevice(device), before;
  }
  Stream stream(Device device, int64_t id) const { return Stream(Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id); }
  Stream getStream(Device device) const override { return stream(device, current_stream[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++last_stream); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    py::gil_scoped_acquire gil;
    clock(std::exchange(*event, model.attr("record")(key(on)).release().ptr())).dec_ref();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    clock(event).dec_ref();
  }
  void block(void* event, const Stream& on) const override { event && tell("wait", key(on), clock(event)); }
  bool queryEvent(void* event) const override { return event && tell("host_sees", clock(event)), true; }
  void synchronizeEvent(void* event) const override { event && tell("sync_event", clock(event)); }
  bool queryStream(const Stream& on) const override { return synchronizeStream(on), true; }
  void synchronizeStream(const Stream& on) const override { tell("sync_stream", key(on)); }
  void synchronizeDevice(DeviceIndex index) const override { tell("sync_device", int(index < 0 ? current : index)); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& on) const override {
    tell("record_stream", number(data.get()), key(on));
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1.0; }
};

struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex index) {
    device_ = Device(c10::kCUDA, index);
    key_set_ = c10::DispatchKeySet(DispatchKey::CUDA);
  }
  at::CPUGeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    return copy->set_state(*get_state()), copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return tell("is_pinned", number(data)); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return generators.at(index < 0 ? current : index); }
};

// The value, with `change` applied to each tensor in it.
IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, mapped(list.get(at), change));
  return list;
}

using Uses = std::vector<std::pair<Tensor, bool>>;  // Each tensor of a call, and whether it is written.

Uses uses_of(const c10::FunctionSchema& schema, c10::ArrayRef<const IValue> values) {
  Uses uses;
  for (size_t at = 0; at < values.size(); ++at) {
    const auto* alias = schema.arguments()[at].alias_info();
    mapped(values[at], [&](const Tensor& tensor) { return uses.emplace_back(tensor, alias && alias->isWrite()), tensor; });
  }
  return uses;
}

void report(const char* what, const c10::FunctionSchema& schema, const Uses& uses, bool last_flag) {
  py::gil_scoped_acquire gil;
  py::list described;  // The fields of `Use` in checks.py.
  for (const auto& [tensor, written] : uses) {
    if (!tensor.has_storage()) continue;
    int64_t span = tensor.numel() > 0, item = tensor.element_size();
    for (int64_t dim = 0; span && dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
    uintptr_t base = number(tensor.storage().data()), start = base + tensor.storage_offset() * item;
    described.append(py::make_tuple(base, start, start + span * item, written, tensor.is_cuda() ? int(tensor.get_device()) : -1,
                                    tensor.dim(), tensor.numel() * item, tensor.scalar_type() == at::kBool));
  }
  model.attr(what)(schema.name(), schema.overload_name(), described, current_key(), last_flag);
}

void take_shape(const Tensor& tensor, const Tensor& like) {
  if (tensor.sizes() != like.sizes() || tensor.strides() != like.strides() || tensor.storage_offset() != like.storage_offset())
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

Tensor view_on(Storage storage, const Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  take_shape(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

void refill(c10::StorageImpl* storage, size_t size, const void* from, size_t kept) {
  c10::DeviceGuard guard(storage->device());
  auto data = device_memory.allocate(size);
  if (kept) device_memory.copy_data(data.get(), from, kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

void run_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const bool last_flag = count && stack->back().isBool() && stack->back().toBool();
  Uses uses = uses_of(schema, c10::ArrayRef<const IValue>(stack->data() + first, count));
  c10::OptionalDeviceGuard guard;
  for (const auto& [tensor, written] : uses) {
    if (tensor.is_cuda() && !guard.current_device()) guard.reset_device(tensor.device());
    // As on CUDA, a list with host tensors is taken one tensor at a time.
    if (tensor.is_cpu() && (written || tensor.dim()) && schema.name().starts_with("aten::_foreach")) return run_as_is(op, stack);
  }
  std::optional<at::Generator> generator;
  for (size_t at = first; at < stack->size(); ++at) {
    IValue& value = (*stack)[at];
    if (value.isDevice() && value.toDevice().is_cuda()) {
      guard.reset_device(value.toDevice());
      value = Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = std::exchange(value, IValue()).toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    }
  }
  report("before", schema, uses, last_flag);

  std::unordered_map<const void*, Storage> storages;  // Both ways, between the device's and their host twins.
  std::unordered_map<const void*, Tensor> twins;
  auto pair_up = [&](const Storage& one, const Storage& other) {
    storages[one.unsafeGetStorageImpl()] = other, storages[other.unsafeGetStorageImpl()] = one;
  };
  auto twin_of = [&](const Tensor& tensor) {
    if (!twins.count(tensor.unsafeGetTensorImpl())) {
      Tensor twin = view_on(storages.at(tensor.storage().unsafeGetStorageImpl()), tensor);
      twins[tensor.unsafeGetTensorImpl()] = twin, twins[twin.unsafeGetTensorImpl()] = tensor;
    }
    return twins[tensor.unsafeGetTensorImpl()];
  };
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = mapped((*stack)[at], [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return twins[tensor.unsafeGetTensorImpl()] = tensor;
      if (const Storage& own = tensor.storage(); !storages.count(own.unsafeGetStorageImpl()))
        pair_up(own, Storage({}, own.nbytes(), {on_host(own.data()), Device(c10::kCPU)}, c10::GetCPUAllocator(), true));
      return twin_of(tensor);
    });
  try {
    auto swap_random_state = [&] {
      if (!op.hasTag(at::Tag::nondeterministic_seeded)) return;
      at::Generator host = at::detail::getDefaultCPUGenerator(), device = generator.value_or(generators.at(current));
      Tensor state = host.get_state();
      host.set_state(device.get_state());
      device.set_state(state);
    };
    swap_random_state(), in_kernel = true;
    auto leave = c10::make_scope_exit([&] { swap_random_state(), in_kernel = false; });
    run_as_is(op, stack);
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos, "CUDA out of memory.");
    throw;
  }
  for (const auto& [tensor, written] : uses) {  // The kernel may have resized what it wrote.
    if (!written || !tensor.is_cuda()) continue;
    Tensor twin = twin_of(tensor);
    if (const Storage& now = twin.storage(); now.data() != on_host(tensor.storage().data())) {
      refill(tensor.storage().unsafeGetStorageImpl(), now.nbytes(), now.data(), now.nbytes());
      now.set_data_ptr_noswap({on_host(tensor.storage().data()), Device(c10::kCPU)});
    }
    take_shape(tensor, twin);
  }
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = mapped((*stack)[at], [&](const Tensor& tensor) {
      if (twins.count(tensor.unsafeGetTensorImpl())) return twin_of(tensor);
      if (const Storage& made = tensor.storage(); !storages.count(made.unsafeGetStorageImpl())) {
        pair_up(made, Storage({}, made.nbytes(), &device_memory, true));
        if (made.nbytes() && !schema.name().starts_with("aten::empty"))
          device_memory.copy_data(storages[made.unsafeGetStorageImpl()].mutable_data(), made.data(), made.nbytes());
      }
      return uses.emplace_back(twin_of(tensor), true).first;
    });
  report("after", schema, uses, last_flag);
}

std::unique_ptr<at::ObserverContext> watch_host(const at::RecordFunction& call) {
  if (!copies_in_flight || in_kernel) return nullptr;
  if (auto name = call.operator_name(); name && served.count(c10::toString(*name))) {
    const auto& schema = c10::Dispatcher::singleton().findSchema(*name)->schema();
    report("host_operator", schema, uses_of(schema, call.inputs()), false);
  }
  return nullptr;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("install", [](py::object checker) {
    model = checker.release();
    // torch made its do-nothing hooks on import and keeps them for good. Ours have no fields, so they fit in their place.
    static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
    c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
    c10::SetAllocator(c10::kCUDA, &device_memory);
    at::addGlobalCallback(at::RecordFunctionCallback(watch_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  });
  module.def("serve", [](const std::string& name, bool touches_data) {
    static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    using torch::CppFunction;
    if (touches_data) served.insert(name);
    library->impl(name.c_str(), touches_data ? CppFunction::makeFromBoxedFunction<run_kernel>() : CppFunction::makeFromBoxedFunction<run_as_is>());
  });
  module.def("add_generator", [](uintptr_t impl) {
    generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(reinterpret_cast<c10::GeneratorImpl*>(impl)));
  });
  module.def("resize_storage", [](uintptr_t impl, size_t size) {
    auto* storage = reinterpret_cast<c10::StorageImpl*>(impl);
    refill(storage, size, storage->data(), std::min(size, storage->nbytes()));
  });
  module.def("watch_host", [](bool on) { copies_in_flight = on; });
  module.def("current", current_key);
  module.def("set_device", [](int index) { Guard().setDevice({c10::kCUDA, DeviceIndex(index)}); });
  module.def("stream_of", [](int index) { return current_stream[index]; });
  module.def("set_stream", [](int index, int64_t id) { current_stream[index] = id; });
  module.def("new_stream", [] { return ++last_stream; });
}
