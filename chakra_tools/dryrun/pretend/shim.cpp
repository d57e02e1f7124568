// The least that PyTorch's C++ needs in order to believe in a CUDA device: a device guard with streams and events,
// hooks, a random generator, an allocator, and the kernels that only make tensors and views. Nothing here computes.
//
// It must be loaded before `import torch`, which settles the hooks for good. It does nothing until `pretend` is called.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <sys/mman.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

// These numbers are also in shim.py.
enum Action { NEW_STREAM = 0, RECORD = 1, BLOCK = 2, SYNC_EVENT = 3, SYNC_STREAM = 4, SYNC_DEVICE = 5 };
using Listener = int64_t (*)(int action, int64_t event, int64_t stream);

extern "C" {
int64_t current_stream = 0;
int64_t views_made = 0;
}

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto CUDA = c10::DeviceType::CUDA;

Listener listener = nullptr;
DeviceIndex device_count = 0;
DeviceIndex current_index = 0;
int64_t last_event = 0;

Device resolved(Device device) {
  return device.has_index() ? device : Device(CUDA, current_index);
}

Stream stream_on(Device device, int64_t id) {
  return Stream(Stream::UNSAFE, resolved(device), id);
}

int64_t number_of(void* event) {
  return reinterpret_cast<int64_t>(event);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(CUDA, current_index); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal. The script uses ", device,
                ", but --ranks and --gpus-per-node give a node ", int(device_count), " GPU(s).");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = resolved(device).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, listener(NEW_STREAM, 0, 0)); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream = stream.id();
    return before;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream& stream) const override { listener(SYNC_STREAM, 0, stream.id()); }
  void synchronizeDevice(DeviceIndex) const override { listener(SYNC_DEVICE, 0, 0); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(++last_event);
    listener(RECORD, last_event, stream.id());
  }
  void block(void* event, const Stream& stream) const override { listener(BLOCK, number_of(event), stream.id()); }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override { listener(SYNC_EVENT, number_of(event), 0); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1.0; }  // scripts divide by it
};

// Its state is a seed and an offset, as Philox's is. DTensor reads both.
struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {0, 0};

  explicit Generator(Device device) : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override {
    state[0] = seed;
    state[1] = 0;
  }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    std::memcpy(state, bytes.data(), std::min<size_t>(sizeof state, bytes.numel()));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof state)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

// Host memory that takes no room until it is written. Only small tensors with real values ever are.
struct LazyAllocator final : c10::Allocator {
  static constexpr size_t HEADER = 64;  // holds the length, and keeps PyTorch's alignment
  static constexpr size_t MAPPED_FROM = 1 << 16;
  bool is_cuda;

  explicit LazyAllocator(bool is_cuda) : is_cuda(is_cuda) {}

  // By length. Mapping a block anew would cost more than the rest of an operator. Threads free tensors until the end.
  static inline auto& freed = *new std::map<size_t, std::vector<void*>>();
  static inline std::mutex freed_lock;

  static void* mapped(size_t length) {
    std::lock_guard<std::mutex> lock(freed_lock);
    std::vector<void*>& blocks = freed[length];
    if (blocks.empty()) {
      return mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    void* block = blocks.back();
    blocks.pop_back();
    return block;
  }

  static void release(void* data) {
    if (!data) {
      return;
    }
    char* block = static_cast<char*>(data) - HEADER;
    size_t length = *reinterpret_cast<size_t*>(block);
    if (length >= MAPPED_FROM) {
      std::lock_guard<std::mutex> lock(freed_lock);
      freed[length].push_back(block);
    } else {
      std::free(block);
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    Device device = is_cuda ? Device(CUDA, current_index) : Device(c10::kCPU);
    if (!bytes) {
      return {nullptr, nullptr, &release, device};
    }
    size_t length = (bytes + 2 * HEADER - 1) / HEADER * HEADER;
    void* block = nullptr;
    if (length >= MAPPED_FROM) {
      block = mapped(length);
    } else if ((block = std::aligned_alloc(HEADER, length))) {
      std::memset(block, 0, length);
    }
    TORCH_CHECK(block && block != MAP_FAILED, "The dry run cannot reserve addresses for ", bytes, " bytes");
    *static_cast<size_t*>(block) = length;
    void* data = static_cast<char*>(block) + HEADER;
    return {data, data, &release, device};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

LazyAllocator cuda_allocator(true);
LazyAllocator cpu_allocator(false);

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return device_count > 0; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == current_index; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &cpu_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &cuda_allocator; }
  void deviceSynchronize(DeviceIndex) const override { listener(SYNC_DEVICE, 0, 0); }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(resolved(Device(CUDA, index)));
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static std::map<DeviceIndex, at::Generator> generators;
    return generators.try_emplace(index, getNewGenerator(index)).first->second;
  }
};

const bool has_hooks = [] {
  auto make = [](at::CUDAHooksArgs) -> std::unique_ptr<at::CUDAHooksInterface> { return std::make_unique<Hooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make, c10::REGISTRY_PREFERRED);
  return true;
}();

// DDP times itself, which on a CUDA build takes the driver's events.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void resize(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr data = cuda_allocator.allocate(bytes);
  size_t kept = std::min(bytes, storage->nbytes());
  if (kept && kept < LazyAllocator::MAPPED_FROM) {
    std::memcpy(data.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

template <typename T>
using Optional = std::optional<T>;
const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

at::Tensor empty(at::IntArrayRef size, Optional<at::ScalarType> dtype, Optional<at::Layout>, Optional<Device> device,
                 Optional<bool>, Optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(resolved(device.value_or(CUDA)));
  return at::detail::empty_generic(size, &cuda_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Optional<at::ScalarType> dtype,
                         Optional<at::Layout>, Optional<Device> device, Optional<bool>) {
  c10::DeviceGuard guard(resolved(device.value_or(CUDA)));
  return at::detail::empty_strided_generic(size, stride, &cuda_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

void grow_storage_for(const at::Tensor& tensor) {
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize(tensor.storage().unsafeGetStorageImpl(), needed);
  }
}

const at::Tensor& resize_tensor(const at::Tensor& tensor, at::IntArrayRef size, Optional<at::MemoryFormat>) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  grow_storage_for(tensor);
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  return tensor;
}

at::Tensor& set_whole_storage(at::Tensor& tensor, at::Storage storage) {
  int64_t elements = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, std::move(storage), 0, {elements}, {1});
}

at::Tensor& set_tensor(at::Tensor& tensor, const at::Tensor& source) {
  return set_storage(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// Nearly half of all operators are views, which the dry run only counts. This spares them the way through Python.
struct CountedView final : c10::OperatorKernel {
  using Modes = c10::impl::TorchDispatchModeTLS;
  c10::SafeKernelFunction through_python;

  explicit CountedView(c10::SafeKernelFunction through_python) : through_python(through_python) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const at::Tensor& base = (stack->end() - op.schema().arguments().size())->toTensor();
    bool has_only_our_mode = Modes::stack_len() == 1 && Modes::any_modes_set(/*skip_infra_modes=*/true);
    if (!has_only_our_mode || base.key_set().has(c10::DispatchKey::Python)) {
      through_python.callBoxed(op, keys, stack);
      return;
    }
    views_made += 1;
    c10::impl::ExcludeDispatchKeyGuard of_inner_calls(c10::python_ks);
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python), stack);
  }
};

void count_views() {
  auto& kernels = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::Python, __FILE__, __LINE__);
  const std::pair<std::string, std::string> views[] = {
      {"view", ""},   {"_unsafe_view", ""}, {"t", ""},           {"transpose", "int"},    {"permute", ""},
      {"detach", ""}, {"as_strided", ""},   {"slice", "Tensor"}, {"view_as_complex", ""}, {"view_as_real", ""},
      {"expand", ""}, {"unsqueeze", ""},    {"select", "int"}};
  for (const auto& [name, overload] : views) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload.c_str());
    auto kernel = std::make_unique<CountedView>(op.getComputedKernelForDispatchKey(c10::DispatchKey::Python));
    std::string full_name = overload.empty() ? name : name + "." + overload;
    kernels.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace

extern "C" void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  resize(storage, bytes);
}

// A CUDA build of PyTorch has its own guard, allocator and kernels, which these replace.
extern "C" void pretend(int devices, Listener new_listener) {
  device_count = devices;
  listener = new_listener;
  c10::impl::device_guard_impl_registry[size_t(CUDA)].store(new Guard());
  c10::SetAllocator(CUDA, &cuda_allocator, 255);
  c10::SetCPUAllocator(&cpu_allocator, 255);
  c10d::TimerRegistry()->Register(CUDA, [](Device) { return std::make_unique<NoTimer>(); }, c10::REGISTRY_PREFERRED);

  auto& kernels = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard of_overriding(&silence);
  kernels.impl("empty.memory_format", &empty);
  kernels.impl("empty_strided", &empty_strided);
  kernels.impl("resize_", &resize_tensor);
  kernels.impl("set_.source_Storage", &set_whole_storage);
  kernels.impl("set_.source_Storage_storage_offset", &set_storage);
  kernels.impl("set_.source_Tensor", &set_tensor);
  kernels.impl("as_strided", &at::native::as_strided_tensorimpl);
  kernels.impl("view", &at::native::view);
  kernels.impl("_reshape_alias", &at::native::_reshape_alias);
  kernels.impl("unfold", &at::native::unfold);
  kernels.impl("view_as_real", &at::native::view_as_real);
  kernels.impl("view_as_complex", &at::native::view_as_complex);
  count_views();
}
