// Runs a program. A large batch goes in parts through two lanes in turn, so that one part is copied while another
// computes.
#include "cuda/executable.hpp"

#include <algorithm>
#include <deque>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "cuda/part.hpp"

namespace anybatch::cuda {
namespace {

/// A part moves about this much over the bus: enough to keep the GPU busy, and little enough that the first part's
/// copy, which nothing hides, is short.
constexpr int64_t transfer_bytes_per_part = int64_t{20} << 20;

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Program program, std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), program_(std::move(program)) {}

  void run(const Bindings& bindings) const override {
    if (bindings.batch == 0) return;
    const Handle current = resources_->device.make_current();
    const int64_t moved = bytes_over_the_bus(bindings);
    int64_t part = std::clamp<int64_t>(transfer_bytes_per_part / std::max<int64_t>(moved, 1), 1, program_.largest_part);
    part = ceil_div(bindings.batch, ceil_div(bindings.batch, part));
    const bool overlaps = part < bindings.batch && program_.has_room_for_two_lanes && !bindings.stream;
    const std::vector<std::shared_ptr<Lane>> lanes = borrow_lanes(part, overlaps ? 2 : 1, moved > 0);
    if (moved == 0) return run_parts(bindings, part, lanes);
    with_threads(resources_->settings.threads, [&] {
      const Handle current_here = resources_->device.make_current();  // A busy arena runs this on another thread.
      run_parts(bindings, part, lanes);
    });
  }

  std::optional<int> take_late_failure() const override {
    return program_.report ? take_failed_check(program_.report->late_word.words().front()) : std::nullopt;
  }

  std::vector<double> time_runs(const Bindings& bindings, int repeats) const override {
    const Handle current = resources_->device.make_current();
    int64_t part = std::min(bindings.batch, program_.largest_part);
    const std::shared_ptr<Lane> lane = warmed_lane(bindings, part);
    const auto run_all = [&](int /*repeat*/) {
      for (int64_t first = 0; first < bindings.batch; first += part) {
        const Layout layout(plan(), std::min(part, bindings.batch - first));
        Launcher(program_, layout, *lane).replay(lane->stream(), true);
      }
    };
    run_all(0);  // Keeps the GPU busy while the timed runs are queued.
    std::vector<double> seconds = lane->stream().time(repeats, run_all);
    std::ranges::fill(lane->report(), 0);
    return seconds;
  }

  std::vector<double> time_kernels(const Bindings& bindings) const override {
    const Handle current = resources_->device.make_current();
    int64_t part = std::min(bindings.batch, program_.largest_part);
    const std::shared_ptr<Lane> lane = warmed_lane(bindings, part);
    const Layout layout(plan(), part);
    const Launcher launcher(program_, layout, *lane);
    std::vector<double> seconds(plan().kernels.size());
    for (const Program::Choice& choice : program_.schedule_for(part))
      seconds[choice.first] = launcher.time(choice) * static_cast<double>(bindings.batch) / static_cast<double>(part);
    return seconds;
  }

  std::vector<std::string> kernel_names(int64_t batch) const override {
    std::vector<std::string> names(plan().kernels.size(), "with the one before");
    for (const Program::Choice& choice : program_.schedule_for(batch)) names[choice.first] = choice.variant.name;
    return names;
  }

 private:
  const Plan& plan() const { return program_.plan; }

  /// For one sample.
  int64_t bytes_over_the_bus(const Bindings& bindings) const {
    int64_t bytes = program_.checks_indices ? 1 : 0;
    const auto add = [&](const std::vector<int>& buffers, const auto& ports) {
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        if (ports[i].memory == Memory::host) bytes += plan().buffers[buffers[i]].bytes();
      }
    };
    add(plan().inputs, bindings.inputs);
    add(plan().outputs, bindings.outputs);
    return bytes;
  }

  void run_parts(const Bindings& bindings, int64_t size, std::span<const std::shared_ptr<Lane>> lanes) const {
    std::deque<Part> in_flight;
    const auto finish_oldest = [&] {
      in_flight.front().finish();
      in_flight.pop_front();
    };
    for (int64_t first = 0; first < bindings.batch; first += size) {
      if (in_flight.size() == lanes.size()) finish_oldest();
      Lane& lane = *lanes[first / size % lanes.size()];
      const Stream stream = bindings.stream ? Stream(resources_->device, *bindings.stream) : lane.stream();
      in_flight.emplace_back(program_, bindings, first, std::min(size, bindings.batch - first), lane, stream).start();
    }
    while (!in_flight.empty()) finish_oldest();
  }

  /// Lanes with room for `part` samples each. If the GPU has less free than when the plan was made, `part` shrinks.
  std::vector<std::shared_ptr<Lane>> borrow_lanes(int64_t& part, std::size_t count, bool staged) const {
    while (true) {
      const Layout layout(plan(), part);
      try {
        std::vector<std::shared_ptr<Lane>> lanes;
        while (lanes.size() < count)
          lanes.emplace_back(resources_->lanes.borrow())->reserve(layout.bytes, staged ? layout.staged_bytes : 0);
        return lanes;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::out_of_memory) throw;
        resources_->lanes.free_idle_lanes();
        resources_->tensors->free_idle_blocks();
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
    std::shared_ptr<Lane> lane = borrow_lanes(part, 1, true).front();
    const Part first(program_, bindings, 0, part, *lane, lane->stream());
    first.start();
    first.finish();
    return lane;
  }

  const std::shared_ptr<Resources> resources_;
  const Program program_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(Program program, std::shared_ptr<Resources> resources) {
  return std::make_unique<CudaExecutable>(std::move(program), std::move(resources));
}

}  // namespace anybatch::cuda
