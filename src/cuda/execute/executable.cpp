// Runs a tuned plan. A large batch is split into submissions that alternate between two workspaces, so that one's
// copies overlap the other's kernels.
#include "cuda/execute/executable.hpp"

#include <algorithm>
#include <deque>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "cuda/execute/submission.hpp"

namespace anybatch::cuda {
namespace {

/// A submission moves about this much over PCIe: enough to keep the GPU busy, and little enough that the first one's
/// copy, which overlaps nothing, is short.
constexpr int64_t transfer_bytes_per_submission = int64_t{20} << 20;

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(TunedPlan tuned, std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), tuned_(std::move(tuned)) {}

  void run(const Bindings& bindings) const override {
    if (bindings.batch == 0) return;
    const Handle current = resources_->device.make_current();
    const int64_t moved = bytes_over_the_bus(bindings);
    int64_t samples =
        std::clamp<int64_t>(transfer_bytes_per_submission / std::max<int64_t>(moved, 1), 1, tuned_.largest_submission);
    samples = ceil_div(bindings.batch, ceil_div(bindings.batch, samples));
    const bool overlaps = samples < bindings.batch && tuned_.has_room_for_two_workspaces && !bindings.stream;
    const std::vector<std::shared_ptr<Workspace>> workspaces = borrow_workspaces(samples, overlaps ? 2 : 1, moved > 0);
    if (moved == 0) return submit_all(bindings, samples, workspaces);
    with_threads(resources_->settings.threads, [&] {
      const Handle current_here = resources_->device.make_current();  // A busy TBB arena may use another thread.
      submit_all(bindings, samples, workspaces);
    });
  }

  std::optional<LateFailure> take_late_failure() const override {
    const auto check = tuned_.report ? take_failed_check(tuned_.report->late_word.words().front()) : std::nullopt;
    return check ? std::optional<LateFailure>(plan().checks.at(*check)) : std::nullopt;
  }

  std::vector<double> time_runs(const Bindings& bindings, int repeats) const override {
    const Handle current = resources_->device.make_current();
    int64_t samples = std::min(bindings.batch, tuned_.largest_submission);
    const std::shared_ptr<Workspace> workspace = warmed_workspace(bindings, samples);
    const auto run_all = [&](int /*repeat*/) {
      for (int64_t first = 0; first < bindings.batch; first += samples) {
        const Layout layout(plan(), std::min(samples, bindings.batch - first));
        Launcher(tuned_, layout, *workspace).replay(workspace->stream(), true);
      }
    };
    run_all(0);  // Keeps the GPU busy while the timed runs are queued.
    std::vector<double> seconds = workspace->stream().time(repeats, run_all);
    std::ranges::fill(workspace->report(), 0);
    return seconds;
  }

  std::vector<double> time_kernels(const Bindings& bindings) const override {
    const Handle current = resources_->device.make_current();
    int64_t samples = std::min(bindings.batch, tuned_.largest_submission);
    const std::shared_ptr<Workspace> workspace = warmed_workspace(bindings, samples);
    const Layout layout(plan(), samples);
    const Launcher launcher(tuned_, layout, *workspace);
    std::vector<double> seconds(plan().kernels.size());
    for (const TunedPlan::Choice& choice : tuned_.schedule_for(samples))
      seconds[choice.first] =
          launcher.time(choice) * static_cast<double>(bindings.batch) / static_cast<double>(samples);
    return seconds;
  }

  std::vector<std::string> kernel_names(int64_t batch) const override {
    std::vector<std::string> names(plan().kernels.size(), "with the one before");
    for (const TunedPlan::Choice& choice : tuned_.schedule_for(batch)) names[choice.first] = choice.variant.name;
    return names;
  }

 private:
  const Plan& plan() const { return tuned_.plan; }

  /// For one sample.
  int64_t bytes_over_the_bus(const Bindings& bindings) const {
    int64_t bytes = tuned_.checks_indices ? 1 : 0;
    const auto add = [&](const std::vector<int>& buffers, const auto& ports) {
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        if (ports[i].memory == Memory::host) bytes += plan().buffers[buffers[i]].bytes();
      }
    };
    add(plan().inputs, bindings.inputs);
    add(plan().outputs, bindings.outputs);
    return bytes;
  }

  void submit_all(const Bindings& bindings, int64_t size,
                  std::span<const std::shared_ptr<Workspace>> workspaces) const {
    std::deque<Submission> in_flight;
    const auto finish_oldest = [&] {
      in_flight.front().finish();
      in_flight.pop_front();
    };
    for (int64_t first = 0; first < bindings.batch; first += size) {
      if (in_flight.size() == workspaces.size()) finish_oldest();
      Workspace& workspace = *workspaces[first / size % workspaces.size()];
      const Stream stream = bindings.stream ? Stream(resources_->device, *bindings.stream) : workspace.stream();
      in_flight.emplace_back(tuned_, bindings, first, std::min(size, bindings.batch - first), workspace, stream)
          .start();
    }
    while (!in_flight.empty()) finish_oldest();
  }

  /// Workspaces with room for `samples` each. That shrinks if the GPU has less memory free than when the plan was made.
  std::vector<std::shared_ptr<Workspace>> borrow_workspaces(int64_t& samples, std::size_t count, bool staged) const {
    while (true) {
      const Layout layout(plan(), samples);
      try {
        std::vector<std::shared_ptr<Workspace>> workspaces;
        while (workspaces.size() < count)
          workspaces.emplace_back(resources_->workspaces.borrow())
              ->reserve(layout.bytes, staged ? layout.staged_bytes : 0);
        return workspaces;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::out_of_memory) throw;
        resources_->workspaces.free_idle_workspaces();
        resources_->tensors->free_idle_blocks();
        if (samples == 1 && count == 1) {
          throw Error(error.kind(),
                      fmt::format("one sample needs {} bytes of GPU memory, but {} are free", layout.bytes,
                                  Device::free_bytes()),
                      error.hint());
        }
        if (samples == 1) count = 1;
        samples = ceil_div(samples, 2);
      }
    }
  }

  /// A workspace that has run the batch's first submission, and still holds its data.
  std::shared_ptr<Workspace> warmed_workspace(const Bindings& bindings, int64_t& samples) const {
    std::shared_ptr<Workspace> workspace = borrow_workspaces(samples, 1, true).front();
    const Submission first(tuned_, bindings, 0, samples, *workspace, workspace->stream());
    first.start();
    first.finish();
    return workspace;
  }

  const std::shared_ptr<Resources> resources_;
  const TunedPlan tuned_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(TunedPlan tuned, std::shared_ptr<Resources> resources) {
  return std::make_unique<CudaExecutable>(std::move(tuned), std::move(resources));
}

}  // namespace anybatch::cuda
