// Runs a program. A large batch goes in parts through two lanes in turn, so that one part is copied while another
// computes.
#include "cuda/executable.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/error.hpp"
#include "base/threads.hpp"

namespace anybatch::cuda {
namespace {

/// A part moves about this much over the bus: enough to keep the GPU busy, and little enough that the first part's
/// copy, which nothing hides, is short.
constexpr int64_t transfer_bytes_per_part = int64_t{20} << 20;
constexpr std::uint64_t no_error = ~std::uint64_t{0};

/// One core cannot keep up with the bus.
void copy_in_parallel(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t piece = int64_t{1} << 20;
  parallel_for(ceil_div(bytes, piece),
               [&](int64_t i) { std::memcpy(to + i * piece, from + i * piece, std::min(piece, bytes - i * piece)); });
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Program program, std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), program_(std::move(program)) {}

  void run(const Bindings& bindings) const override {
    if (bindings.batch == 0) return;
    const Handle current = resources_->device.make_current();
    const int64_t moved = std::max<int64_t>(bytes_per_sample(plan()) - plan().arena_bytes, 1);
    int64_t part = std::clamp<int64_t>(transfer_bytes_per_part / moved, 1, program_.largest_part);
    part = ceil_div(bindings.batch, ceil_div(bindings.batch, part));
    const std::vector<std::shared_ptr<Lane>> lanes =
        borrow_lanes(part, part < bindings.batch && program_.has_room_for_two_lanes ? 2 : 1);

    const int64_t parts = ceil_div(bindings.batch, part);
    const int64_t in_flight = std::ssize(lanes);
    const auto layout_of = [&](int64_t i) { return Layout(plan(), std::min(part, bindings.batch - i * part)); };
    with_threads(resources_->settings.threads, [&] {
      const Handle current_here = resources_->device.make_current();  // A busy arena runs this on another thread.
      for (int64_t i = 0; i < parts + in_flight; ++i) {
        Lane& lane = *lanes[i % in_flight];
        if (i >= in_flight) finish(bindings, (i - in_flight) * part, layout_of(i - in_flight), lane);
        if (i < parts) start(bindings, i * part, layout_of(i), lane);
      }
    });
  }

  std::vector<double> time_runs(const Bindings& bindings, int repeats) const override {
    const Handle current = resources_->device.make_current();
    int64_t part = std::min(bindings.batch, program_.largest_part);
    const std::shared_ptr<Lane> lane = warmed_lane(bindings, part);
    const auto run_all = [&](int /*repeat*/) {
      for (int64_t first = 0; first < bindings.batch; first += part)
        replay(Layout(plan(), std::min(part, bindings.batch - first)), *lane);
    };
    run_all(0);  // Keeps the GPU busy while the timed runs are queued.
    return lane->stream().time(repeats, run_all);
  }

  std::vector<double> time_kernels(const Bindings& bindings) const override {
    const Handle current = resources_->device.make_current();
    int64_t part = std::min(bindings.batch, program_.largest_part);
    const std::shared_ptr<Lane> lane = warmed_lane(bindings, part);
    const Layout layout(plan(), part);
    const Launcher launcher(program_, layout, *lane);
    std::vector<double> seconds;
    for (std::size_t kernel = 0; kernel < program_.steps.size(); ++kernel) {
      const Program::Choice& choice = program_.steps[kernel].choice_for(part);
      seconds.push_back(launcher.time(kernel, choice.variant, choice.function) * static_cast<double>(bindings.batch) /
                        static_cast<double>(part));
    }
    return seconds;
  }

  std::vector<std::string> kernel_names(int64_t batch) const override {
    std::vector<std::string> names;
    names.reserve(program_.steps.size());
    for (const Program::Step& step : program_.steps) names.push_back(step.choice_for(batch).variant.name);
    return names;
  }

 private:
  const Plan& plan() const { return program_.plan; }

  /// Lanes with room for `part` samples each. If the GPU has less free than when the plan was made, `part` shrinks.
  std::vector<std::shared_ptr<Lane>> borrow_lanes(int64_t& part, std::size_t count) const {
    while (true) {
      const Layout layout(plan(), part);
      try {
        std::vector<std::shared_ptr<Lane>> lanes;
        while (lanes.size() < count)
          lanes.emplace_back(resources_->lanes.borrow())->reserve(layout.bytes, layout.staged_bytes);
        return lanes;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::out_of_memory) throw;
        resources_->lanes.free_idle_lanes();
        if (part == 1 && count == 1) {
          throw Error(error.kind(),
                      fmt::format("one sample needs {} bytes of GPU memory, but {} are free", layout.bytes,
                                  Device::free_bytes()),
                      error.hint());
        }
        if (part == 1) count = 1;
        part = ceil_div(part, 2);
      }
    }
  }

  /// A lane that has run the first part of the batch, and still holds it.
  std::shared_ptr<Lane> warmed_lane(const Bindings& bindings, int64_t& part) const {
    std::shared_ptr<Lane> lane = borrow_lanes(part, 1).front();
    const Layout layout(plan(), part);
    start(bindings, 0, layout, *lane);
    finish(bindings, 0, layout, *lane);
    return lane;
  }

  void replay(const Layout& layout, Lane& lane) const {
    lane.stream().replay(lane.graph(id_, layout.batch, [&] {
      const Launcher launcher(program_, layout, lane);
      for (std::size_t kernel = 0; kernel < program_.steps.size(); ++kernel) launcher.launch(kernel);
    }));
  }

  /// Sets the part that begins with sample `first` on its way.
  void start(const Bindings& bindings, int64_t first, const Layout& layout, Lane& lane) const {
    const std::span<std::byte> staging = lane.staging().first(layout.staged_bytes);
    for (std::size_t i = 0; i < plan().inputs.size(); ++i) {
      const Buffer& buffer = plan().buffers[plan().inputs[i]];
      copy_in_parallel(&staging[layout.offsets[plan().inputs[i]]],
                       bindings.inputs[i].data + (buffer.shared ? 0 : first * buffer.bytes()),
                       buffer.bytes() * (buffer.shared ? 1 : layout.batch));
    }
    std::memcpy(&staging[layout.error_word], &no_error, sizeof no_error);
    lane.stream().upload(lane.address(), staging.first(layout.error_word + sizeof no_error));
    replay(layout, lane);
    lane.stream().download(staging.subspan(layout.error_word), lane.address() + layout.error_word);
  }

  void finish(const Bindings& bindings, int64_t first, const Layout& layout, const Lane& lane) const {
    lane.stream().wait();
    const std::byte* staging = lane.staging().data();
    std::uint64_t error = 0;
    std::memcpy(&error, staging + layout.error_word, sizeof error);
    if (error != no_error)
      throw IndexError(plan().kernels.at(error >> 32).checks_indices_of, first + static_cast<std::uint32_t>(error));
    for (std::size_t i = 0; i < plan().outputs.size(); ++i) {
      const int64_t bytes = plan().buffers[plan().outputs[i]].bytes();
      copy_in_parallel(bindings.outputs[i].data + first * bytes, staging + layout.offsets[plan().outputs[i]],
                       layout.batch * bytes);
    }
  }

  static std::uint64_t new_id() {
    static std::atomic<std::uint64_t> next = 0;
    return next++;
  }

  const std::shared_ptr<Resources> resources_;
  const Program program_;
  const std::uint64_t id_ = new_id();  ///< Tells its graphs from those of other plans in the same lanes.
};

}  // namespace

std::unique_ptr<Executable> make_executable(Program program, std::shared_ptr<Resources> resources) {
  return std::make_unique<CudaExecutable>(std::move(program), std::move(resources));
}

}  // namespace anybatch::cuda
