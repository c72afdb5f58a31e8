#include "cuda/execute/launcher.hpp"

#include <algorithm>

namespace anybatch::cuda {
namespace {

/// Parts with this many rows on average fill the GPU by themselves, and a table of their rows would only cost time.
constexpr int64_t rows_worth_a_launch = 4096;

}  // namespace

/// Makes the launches for a layout of several parts, and the tables in which their blocks and rows find their samples.
class Launcher::Packer {
 public:
  /// `tables` is where those will be on the GPU.
  Packer(const Launcher& launcher, Address tables) : launcher_(launcher), layout_(launcher.layout_), start_(tables) {
    for (std::size_t place = 0; place < launcher.job_count(); ++place) {
      const Job job = launcher.job(place);
      switch (job.variant.packing) {
        case Packing::samples: add(job, for_all(job)); break;
        case Packing::rows: add_by_rows(job); break;
        case Packing::frames: add_by_frames(job); break;
        case Packing::apart: add_apart(job); break;
      }
    }
  }

  std::span<const BoundLaunch> launches() const { return launches_; }
  std::span<const std::byte> tables() const { return std::as_bytes(std::span(tables_)); }

 private:
  Address next_table() const { return start_ + tables().size(); }
  void add(const Job& job, const Arguments& at) { launches_.push_back({job.function, job.variant.launch(at)}); }

  Arguments for_all(const Job& job) const {
    Arguments at = launcher_.arguments(job, 0);
    at.head.batch = static_cast<int>(layout_.samples);
    return at;
  }

  void add_apart(const Job& job) {
    for (std::size_t part = 0; part < layout_.parts.size(); ++part) add(job, launcher_.arguments(job, part));
  }

  void add_by_rows(const Job& job) {
    Arguments at = for_all(job);
    std::vector<int64_t> rows;
    for (const Part& part : layout_.parts)
      at.packed_rows += part.count * rows.emplace_back(part.sized->sizes(job.variant.rows));
    if (at.packed_rows > rows_worth_a_launch * std::ssize(rows)) return add_apart(job);

    const auto [table, is_new] = row_tables_.try_emplace(rows, next_table());
    for (std::uint64_t part = 0, sample = 0; is_new && part < rows.size(); ++part) {
      for (int64_t i = 0; i < layout_.parts[part].count; ++i, ++sample) {
        for (int64_t row = 0; row < rows[part]; ++row) tables_.push_back(sample << 32 | row);
      }
    }
    at.head.table = table->second;
    add(job, at);
  }

  void add_by_frames(const Job& job) {
    Arguments all = launcher_.arguments(job, 0);
    all.head.table = next_table();
    all.head.parts = layout_.parts.size();
    int64_t blocks = 0;
    for (std::size_t part = 0; part < layout_.parts.size(); ++part) {
      Arguments at = launcher_.arguments(job, part);
      at.head.first_block = blocks;
      const Launch own = job.variant.launch(at);
      tables_.insert(tables_.end(), own.frame.begin(), own.frame.end());
      blocks += own.blocks;
    }
    add(job, all);
    launches_.back().launch.blocks = blocks;
  }

  const Launcher& launcher_;
  const Layout& layout_;
  Address start_;
  std::vector<BoundLaunch> launches_;
  std::vector<std::uint64_t> tables_;
  std::map<std::vector<int64_t>, Address> row_tables_;  ///< By the rows of a sample of each part.
};

Launcher::Launcher(const Layout& layout, Workspace& workspace, bool is_awaited)
    : layout_(layout), tuned_(layout.tuned()), workspace_(workspace), is_awaited_(is_awaited) {
  if (!tuned_.schedules.empty()) schedule_ = &tuned_.schedule_for(layout.work);
  if (tuned_.report) workspace.reserve_checks(layout.samples);
  if (tuned_.has_crews) workspace.reserve_crew_memory();

  std::vector<Address> next = tuned_.constants;
  for (std::size_t i = 0; i < next.size(); ++i) {
    if (next[i] == 0) next[i] = workspace.address() + layout.offsets[i];
  }
  for (const auto& [buffer, address] : layout.in_place) next[buffer] = address;
  for (const int buffer : layout.mapped)
    next[buffer] = address_of(workspace.staging().data()) + (layout.offsets[buffer] - layout.staged_inputs);
  Address table = workspace.address() + layout.tables;
  for (int64_t samples = 0; const Part& part : layout.parts) {
    for (const int buffer : tuned_.tables)
      next[buffer] = std::exchange(table, table + round_up(part.sized->bytes[buffer], buffer_alignment));
    buffers_.push_back(next);
    samples_before_.push_back(std::exchange(samples, samples + part.count));
    for (std::size_t i = 0; i < next.size(); ++i) next[i] += part.count * part.sized->sample_strides[i];
  }
}

Launcher::Job Launcher::job(std::size_t place) const {
  if (place == schedule_->size()) return {tuned_.report->variant, tuned_.report->function, 0, false};
  const TunedPlan::Choice& choice = (*schedule_)[place];
  return {choice.variant, choice.function, choice.first, place % 2 == 1};
}

Arguments Launcher::arguments(const Job& job, std::size_t part) const {
  const Part& samples = layout_.parts[part];
  const Address word = sizeof(std::uint32_t) * samples_before_[part];
  Arguments at{.head = {.weights = job.kernel < tuned_.weights.size() ? tuned_.weights[job.kernel] : 0,
                        .failed_checks = workspace_.failed_checks().address() + word,
                        .alarm = address_of(workspace_.alarm()),
                        .batch = static_cast<int>(samples.count),
                        .index_check = static_cast<unsigned>(tuned_.index_check_of(job.kernel)),
                        .backwards = job.backwards ? 1U : 0U},
               .sizes = &samples.sized->sizes,
               .buffers = buffers_[part],
               .weights = std::span(tuned_.weights).subspan(job.kernel),
               .report = address_of(workspace_.report().data()) + word,
               .is_awaited = is_awaited_,
               .crew_memory = workspace_.crew_memory().address(),
               .samples_before = samples_before_[part],
               .all_samples = layout_.samples};
  if (!is_awaited_ && tuned_.report) {
    at.report = address_of(tuned_.report->late_words.bytes().data());
    at.first_sample = samples.bindings->first_sample + samples.first;
  }
  return at;
}

/// From pageable memory, which the driver has read when the copy returns. Pinned memory would have to stay as it is
/// until a run that was only queued has begun.
void Launcher::upload_tables(const Stream& stream) const {
  std::vector<std::byte> all;
  for (const Part& part : layout_.parts) all.insert(all.end(), part.sized->tables.begin(), part.sized->tables.end());
  stream.copy(workspace_.address() + layout_.tables, address_of(all.data()), std::ssize(all));
}

void Launcher::launch_packed(const Stream& stream) const {
  const Packer packer(*this, workspace_.launch_tables().address());
  if (workspace_.reserve_launch_tables(std::ssize(packer.tables()))) return launch_packed(stream);
  stream.copy(workspace_.launch_tables().address(), address_of(packer.tables().data()), std::ssize(packer.tables()));
  for (const BoundLaunch& launch : packer.launches()) stream.launch(launch, &launch != packer.launches().data());
}

Waits Launcher::waits() const {
  if (!layout_.has_branches) return in_a_row(job_count());
  std::vector<std::size_t> firsts;
  for (const TunedPlan::Choice& choice : *schedule_) firsts.push_back(choice.first);
  if (queues_report()) firsts.push_back(tuned_.plan.kernels.size());
  return tuned_.branches.value().waits_of(firsts);
}

void Launcher::update(Recording& recording) const {
  const Recording::Work work{layout_.parts.front().sized->id, layout_.samples};
  std::vector<bool> is_stale(job_count(), std::exchange(recording.held, work) != work);
  if (!recording.graph) {
    std::vector<BoundLaunch> launches;
    launches.reserve(job_count());
    for (std::size_t place = 0; place < job_count(); ++place) launches.push_back(launch_of(job(place)));
    recording.graph.emplace(workspace_.device(), launches, waits());
    recording.buffers = buffers_.front();
    recording.report = queues_report() ? launches.back().launch.frame : std::vector<std::uint64_t>();
    return;
  }
  for (const auto& [buffer, kernels] : tuned_.users) {
    if (std::exchange(recording.buffers[buffer], buffers_.front()[buffer]) == buffers_.front()[buffer]) continue;
    for (const std::size_t kernel : kernels)
      is_stale[std::ranges::upper_bound(*schedule_, kernel, {}, &TunedPlan::Choice::first) - schedule_->begin() - 1] =
          true;
  }
  for (std::size_t place = 0; place < schedule_->size(); ++place) {
    if (is_stale[place]) recording.graph->replace(place, launch_of(job(place)));
  }
  if (!queues_report()) return;
  const BoundLaunch report = launch_of(job(schedule_->size()));
  if (std::exchange(recording.report, report.launch.frame) != report.launch.frame)
    recording.graph->replace(schedule_->size(), report);
}

void Launcher::queue(const Stream& stream) const {
  upload_tables(stream);
  if (layout_.parts.size() > 1) return launch_packed(stream);
  const Recording::Work work{layout_.parts.front().sized->id, layout_.samples};
  Recording& recording =
      workspace_.recording_of(4 * schedule_->id + (layout_.has_branches ? 2 : 0) + (queues_report() ? 1 : 0));
  if (std::exchange(recording.last, work) == work || recording.held == work) {
    update(recording);
    return stream.replay(*recording.graph);
  }
  // The first does not start early, since the report reads the inputs without waiting for whatever wrote them.
  for (std::size_t place = 0; place < job_count(); ++place) stream.launch(launch_of(job(place)), place > 0);
}

void Launcher::finish_report(const Stream& stream) const {
  if (!tuned_.report || std::exchange(*workspace_.alarm(), 0) == 0 || queues_report()) return;
  const Job report = job(schedule_->size());
  for (std::size_t part = 0; part < layout_.parts.size(); ++part)
    stream.launch({report.function, report.variant.launch(arguments(report, part))}, false);
  stream.wait();
}

double Launcher::time(const TunedPlan::Choice& choice, const ColdWeights* cold) const {
  constexpr int count = 16;  // Back to back, to amortize the cost of starting the graph.
  constexpr int replays = 3;
  const Job job{choice.variant, choice.function, choice.first, false};
  std::vector<BoundLaunch> launches;
  launches.reserve(count);
  for (int64_t next = 0; launches.size() < count;) {
    Arguments at = arguments(job, 0);
    std::vector<Address> weights(at.weights.begin(), at.weights.begin() + choice.kernels);
    for (std::size_t i = 0; cold != nullptr && i < weights.size(); ++i) {
      const int64_t bytes = round_up(tuned_.weight_sizes[choice.first + i], buffer_alignment);
      if (next + bytes > cold->copies.size()) next = 0;
      if (bytes <= cold->copies.size()) weights[i] = cold->copies.address() + std::exchange(next, next + bytes);
    }
    at.weights = weights;
    at.head.weights = weights.front();
    launches.push_back({choice.function, choice.variant.launch(at)});
  }

  const Stream& stream = workspace_.stream();
  workspace_.take_up_on(stream);
  const CudaGraph graph(workspace_.device(), launches, in_a_row(count));
  const std::vector<double> times = stream.time(2 * replays, [&](int turn) {
    if (turn % 2 == 1) return stream.replay(graph);
    if (cold != nullptr) stream.fill_with_zeros(cold->flush);
  });
  double seconds = times[1];
  for (int turn = 3; turn < 2 * replays; turn += 2) seconds = std::min(seconds, times[turn]);
  stream.fill_with_zeros(workspace_.failed_checks());  // It ran on stale data, and no report cleared these.
  stream.wait();
  return seconds / count;
}

}  // namespace anybatch::cuda
