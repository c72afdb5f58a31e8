#include "cuda/driver/driver.hpp"

#include <unistd.h>

#include "base/system/cgroup.hpp"
#include "cuda/driver/driver_api.hpp"

namespace anybatch::cuda {
namespace {

constexpr int oldest_architecture = 70;
constexpr int programmatic_edges_since = 12030;
/// The legacy default stream. The streams made here are non-blocking, so they do not synchronize with it.
constexpr void* default_stream = nullptr;

/// Whether a kernel can start while the one before it runs.
bool has_dependent_launch(const Gpu& gpu) { return gpu.architecture >= 90; }

const api::Driver& driver() {
  static const api::Driver loaded = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library != nullptr) return api::Driver{library};
    throw Error(ErrorKind::device, "no GPU can be used: the NVIDIA driver (libcuda.so.1) is not installed",
                "install the driver (in a container, pass the GPU through), or use device 'cpu'");
  }();
  return loaded;
}

std::string describe(api::Status status) {
  const char* text = nullptr;
  driver().error_string(status, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown error", status);
}

template <class Signature, class... Arguments>
void call(Entry<Signature> api::Driver::*member, Arguments... arguments) {
  const Entry<Signature>& entry = driver().*member;
  const api::Status status = entry(arguments...);
  if (status == api::success) return;
  if (status == api::out_of_memory) {
    throw Error(ErrorKind::out_of_memory, fmt::format("the GPU is out of memory in {}", entry.name()),
                "free some of its memory, or use device 'cpu'");
  }
  throw Error(ErrorKind::device, fmt::format("the GPU failed in {}: {}", entry.name(), describe(status)));
}

/// CUDA does not survive a fork, and what it then does is undefined.
bool is_forked() {
  static const pid_t first_user = getpid();
  return getpid() != first_user;
}

template <class Signature, class... Arguments>
Handle create(const Device& device, Entry<Signature> api::Driver::*make,
              Entry<api::Status(void*)> api::Driver::*destroy, Arguments... arguments) {
  void* object = nullptr;
  call(make, &object, arguments...);
  return device.own(object, [destroy](void* owned) { (driver().*destroy)(owned); });
}

api::TensorMap encode(const TensorMapSpec& spec) {
  using u32 = std::uint32_t;
  const std::vector<std::uint64_t> sizes(spec.sizes.begin(), spec.sizes.end());
  const std::vector<std::uint64_t> strides(spec.stride_bytes.begin(), spec.stride_bytes.end());
  const api::TensorMapType type = size_of(spec.dtype) == 1   ? api::map_of_u8
                                  : size_of(spec.dtype) == 2 ? api::map_of_f16
                                                             : api::map_of_tf32;
  const api::TensorMapSwizzle swizzle = spec.box_row_bytes == 128  ? api::swizzle_128
                                        : spec.box_row_bytes == 64 ? api::swizzle_64
                                                                   : api::swizzle_32;
  const std::array box{static_cast<u32>(spec.box_row_bytes / size_of(spec.dtype)), static_cast<u32>(spec.box_rows)};
  const std::array<u32, 4> steps{1, static_cast<u32>(spec.step[0]), static_cast<u32>(spec.step[1]), 1};
  api::TensorMap map{};
  if (sizes.size() == 2) {
    call(&api::Driver::encode_tiled, &map, type, 2, spec.address, sizes.data(), strides.data(), box.data(),
         steps.data(), api::no_interleave, swizzle, api::promote_128_bytes, api::fill_with_zeros);
  } else {
    call(&api::Driver::encode_im2col, &map, type, 4, spec.address, sizes.data(), strides.data(),
         spec.lower_corner.data(), spec.upper_corner.data(), box[0], box[1], steps.data(), api::no_interleave, swizzle,
         api::promote_128_bytes, api::fill_with_zeros);
  }
  return map;
}

}  // namespace

/// A launch as the driver takes it.
class DriverLaunch {
 public:
  explicit DriverLaunch(const BoundLaunch& bound) : bound_(bound) {
    for (const TensorMapSpec& spec : bound.launch.maps)
      maps_.push_back(spec.sizes.empty() ? api::TensorMap{} : encode(spec));
  }

  api::KernelNode node(bool spreads) {
    pointers_ = {bound_.launch.frame.data(), maps_.data()};
    return {bound_.function.function_,
            {static_cast<unsigned>(bound_.launch.blocks), 1, 1},
            {static_cast<unsigned>(bound_.launch.threads), 1, 1},
            static_cast<unsigned>(spreads ? bound_.function.shared_bytes_for(bound_.launch.blocks)
                                          : bound_.function.shared_bytes_),
            pointers_.data()};
  }

 private:
  const BoundLaunch& bound_;
  std::vector<api::TensorMap> maps_;
  std::array<const void*, 2> pointers_{};
};

Device::Device(int ordinal, const std::optional<Card>& imitated) {
  int count = 0;
  if (const api::Status status = driver().init(0); status != api::success) {
    throw Error(ErrorKind::device, fmt::format("no GPU can be used: {}", describe(status)),
                "check that nvidia-smi lists one, or use device 'cpu'");
  }
  call(&api::Driver::device_count, &count);
  if (ordinal >= count) {
    throw Error(ErrorKind::device,
                fmt::format("there is no GPU cuda:{}: this process sees {}, numbered from 0", ordinal, count),
                "choose another, or check CUDA_VISIBLE_DEVICES");
  }
  int device = 0;
  call(&api::Driver::device, &device, ordinal);
  const auto attribute = [&](api::DeviceAttribute which) {
    int value = 0;
    call(&api::Driver::device_attribute, &value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  call(&api::Driver::device_name, name.data(), static_cast<int>(name.size()), device);
  name_ = name.data();
  const int architecture = 10 * attribute(api::capability_major) + attribute(api::capability_minor);
  if (architecture < oldest_architecture) {
    throw Error(
        ErrorKind::device,
        fmt::format("the GPU {} is sm_{}, and anybatch needs sm_{} or later", name_, architecture, oldest_architecture),
        "use device 'cpu'");
  }
  gpu_ = {architecture, attribute(api::multiprocessor_count), attribute(api::shared_bytes_per_multiprocessor),
          best_tier(architecture)};
  real_architecture_ = architecture;
  shares_host_memory_ = attribute(api::integrated) != 0;
  l2_bytes_ = attribute(api::l2_cache_bytes);
  if (imitated) imitate(*imitated);
  call(&api::Driver::version, &driver_version_);
  // Never released: the next engine would pay a third of a second to make it again.
  call(&api::Driver::retain_context, &context_, device);
}

void Device::imitate(const Card& card) {
  const Gpu wanted = card.gpu();
  if (wanted.tier > gpu_.tier || wanted.shared_bytes_per_sm > gpu_.shared_bytes_per_sm ||
      (has_dependent_launch(wanted) && !has_dependent_launch(gpu_))) {
    throw Error(ErrorKind::device, fmt::format("the GPU {} lacks what it takes to imitate {}", name_, card.name),
                "unset ANYBATCH_CUDA_CARD, or name an older card");
  }
  gpu_ = wanted;
  shares_host_memory_ = card.shares_host_memory;
  name_ += fmt::format(" as {}", card.name);
}

Handle Device::make_current() const {
  if (is_forked()) {
    throw Error(ErrorKind::device, "the GPU cannot be used in a process that was forked after its parent used it",
                "start worker processes with 'spawn', or build the engine after the fork");
  }
  call(&api::Driver::push_context, context_);
  return {context_, [](void* context) { driver().pop_context(&context); }};
}

int64_t Device::free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  call(&api::Driver::memory_info, &free, &total);
  return static_cast<int64_t>(free);
}

// Of shared memory the driver counts neither the page cache, which would give way, nor a container's limit. Half is
// left for the caller's tensors, since to run out there ends the process.
int64_t Device::spare_bytes() const { return shares_host_memory_ ? free_memory() / 2 : free_bytes(); }

std::optional<int> Device::holder_of(Address address) {
  int ordinal = 0;
  if (driver().pointer_attribute(&ordinal, api::pointer_device_ordinal, address) != api::success) return std::nullopt;
  return ordinal;
}

Handle Device::own(void* object, std::function<void(void*)> destroy) const {
  return {object, [context = context_, destroy = std::move(destroy)](void* owned) mutable {
            if (is_forked() || driver().push_context(context) != api::success)
              return;  // As when the process is ending.
            destroy(owned);
            driver().pop_context(&context);
          }};
}

DeviceMemory::DeviceMemory(const Device& device, int64_t bytes)
    : memory_(create(device, &api::Driver::allocate, &api::Driver::free, bytes)), size_(bytes) {
  call(&api::Driver::fill, address(), 0, bytes, default_stream);
  call(&api::Driver::synchronize, default_stream);
}

DeviceMemory::DeviceMemory(const Device& device, std::span<const std::byte> contents)
    : memory_(create(device, &api::Driver::allocate, &api::Driver::free, contents.size())),
      size_(std::ssize(contents)) {
  call(&api::Driver::copy, address(), address_of(contents.data()), contents.size(), default_stream);
  call(&api::Driver::synchronize, default_stream);
}

PinnedMemory::PinnedMemory(const Device& device, int64_t bytes)
    : memory_(create(device, &api::Driver::allocate_pinned, &api::Driver::free_pinned, bytes)), size_(bytes) {}

Function::Function(const Device& device, const std::string& cubin, int64_t shared_bytes)
    : module_(create(device, &api::Driver::load_module, &api::Driver::unload_module, cubin.data())),
      shared_bytes_(shared_bytes) {
  call(&api::Driver::function, &function_, module_.get(), "run");
  if (shared_bytes_ == 0) return;
  if (has_dependent_launch(device.gpu())) spreads_over_ = device.gpu();
  ensure(shared_bytes_ <= device.gpu().shared_bytes_per_sm, "a kernel fits the card's shared memory");
  call(&api::Driver::set_function_attribute, function_, api::max_dynamic_shared_bytes,
       static_cast<int>(shared_bytes_for(1)));
  // The largest carveout, even for little shared memory: a GEMM starts sooner after a norm that splits L1 and shared
  // memory in the same way.
  call(&api::Driver::set_function_attribute, function_, api::preferred_shared_carveout, 100);
}

int64_t Function::shared_bytes_for(int64_t blocks) const {
  if (!spreads_over_) return shared_bytes_;
  const int64_t one_too_many = ceil_div(std::max<int64_t>(blocks, 1), spreads_over_->sm_count) + 1;
  return std::max(shared_bytes_, spreads_over_->shared_bytes_per_sm / one_too_many - reserved_shared_bytes + 1);
}

CudaGraph::CudaGraph(const Device& device, std::span<const BoundLaunch> launches,
                     std::span<const std::vector<std::size_t>> waits)
    : graph_(create(device, &api::Driver::create_graph, &api::Driver::destroy_graph, 0)) {
  const bool starts_early = has_dependent_launch(device.gpu()) && device.driver_version() >= programmatic_edges_since;
  for (std::size_t i = 1; i < waits.size(); ++i) is_a_row_ &= waits[i] == std::vector{i - 1};
  for (const BoundLaunch& bound : launches) {
    DriverLaunch arguments(bound);
    const api::KernelNode node = arguments.node(is_a_row_);
    std::vector<void*> before;
    for (const std::size_t earlier : waits[nodes_.size()]) before.push_back(nodes_.at(earlier));
    const std::size_t early = starts_early && !before.empty() ? 1 : 0;  // It overlaps only the first that it waits for.
    void* added = nullptr;
    call(&api::Driver::add_node, &added, graph_.get(), before.data() + early, before.size() - early, &node);
    const api::ProgrammaticEdge edge;
    if (early > 0) call(&api::Driver::add_edges, graph_.get(), before.data(), &added, &edge, 1);
    nodes_.push_back(added);
  }
  instance_ = create(device, &api::Driver::instantiate, &api::Driver::destroy_instance, graph_.get(), 0);
}

void CudaGraph::replace(std::size_t place, const BoundLaunch& bound) {
  DriverLaunch arguments(bound);
  const api::KernelNode node = arguments.node(is_a_row_);
  call(&api::Driver::update_node, instance_.get(), nodes_.at(place), &node);
}

Event::Event(const Device& device, bool timed)
    : event_(create(device, &api::Driver::create_event, &api::Driver::destroy_event,
                    timed ? 0 : api::event_without_timing)) {}

bool Event::is_reached() const { return driver().query_event(event_.get()) != api::not_ready; }

Stream::Stream(const Device& device)
    : device_(device),
      stream_(create(device, &api::Driver::create_stream, &api::Driver::destroy_stream, api::non_blocking_stream)) {}

void Stream::launch(const BoundLaunch& bound, bool starts_early) const {
  DriverLaunch arguments(bound);
  const api::KernelNode node = arguments.node(true);
  if (starts_early && has_dependent_launch(device_.gpu())) {
    const api::LaunchAttribute programmatic;
    const api::LaunchConfig config{node.grid, node.block, node.shared_bytes, stream_.get(), &programmatic, 1};
    call(&api::Driver::launch_with_attributes, &config, node.function, node.arguments, nullptr);
  } else {
    call(&api::Driver::launch, node.function, node.grid[0], 1, 1, node.block[0], 1, 1, node.shared_bytes, stream_.get(),
         node.arguments, nullptr);
  }
}

void Stream::copy(Address to, Address from, int64_t bytes) const {
  if (bytes > 0) call(&api::Driver::copy, to, from, bytes, stream_.get());
}

void Stream::fill_with_zeros(const DeviceMemory& memory) const {
  if (memory.size() > 0) call(&api::Driver::fill, memory.address(), 0, memory.size(), stream_.get());
}

void Stream::wait() const { call(&api::Driver::synchronize, stream_.get()); }

void Stream::record(const Event& event) const { call(&api::Driver::record_event, event.event_.get(), stream_.get()); }

void Stream::follow(const Event& event) const {
  call(&api::Driver::wait_for_event, stream_.get(), event.event_.get(), 0);
}

void Stream::replay(const CudaGraph& graph) const {
  call(&api::Driver::launch_graph, graph.instance_.get(), stream_.get());
}

std::vector<double> Stream::time(int count, const std::function<void(int)>& enqueue) const {
  std::vector<Event> events;
  while (std::ssize(events) <= count) events.emplace_back(device_, true);
  for (int i = 0; i <= count; ++i) {
    record(events[i]);
    if (i < count) enqueue(i);
  }
  wait();
  std::vector<double> seconds;
  for (int i = 0; i < count; ++i) {
    float milliseconds = 0;
    call(&api::Driver::elapsed_milliseconds, &milliseconds, events[i].event_.get(), events[i + 1].event_.get());
    seconds.push_back(milliseconds / 1e3);
  }
  return seconds;
}

}  // namespace anybatch::cuda
