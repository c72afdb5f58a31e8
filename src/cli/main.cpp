#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <new>

#include "base/error.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "detect/heads/head.hpp"

namespace anybatch::cli {
namespace {

constexpr int failure = 1;
constexpr int wrong_usage = 2;

int fail(int status, std::string_view message) {
  clear_progress();
  fmt::print(stderr, "error: {}\n", printable(message));
  return status;
}

/// Adds a flag for each of the engine's options. An invalid value is a usage error.
void add_engine_options(CLI::App& command, Options& options) {
  for (const Options::Description& option : Options::descriptions()) {
    std::string flag = fmt::format("--{}", option.name);
    std::ranges::replace(flag, '_', '-');
    const auto set = [&options, name = option.name](const std::string& text) {
      try {
        options.set(name, text);
      } catch (const Error& error) {
        throw CLI::ValidationError(error.what());
      }
    };
    const std::string help(option.help);
    // A switch that stands alone has the value "true".
    CLI::Option* added = option.syntax.empty() ? command.add_flag(flag, help)
                                               : command.add_option(flag, help)->type_name(std::string(option.syntax));
    added->each(set)->take_all()->group("Engine options");
  }
}

CLI::Validator at_least_one() { return CLI::Range(1, 1 << 30).description(""); }

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "anybatch " ANYBATCH_VERSION);
    app_.require_subcommand(0, 1);

    CLI::App& build = add("build", "Compile an ONNX model into an engine file", [this] { cli::build(job_); });
    build.add_option("-o,--output", job_.output, "The engine file; by default MODEL with the extension .engine")
        ->type_name("FILE");

    add_run_options(add("run", "Run a model on images or arrays", [this] { run(job_, run_); }));

    add_eval_options(add("eval", "Score a model on labelled samples: top-1 and top-5, or COCO AP",
                         [this] { eval(job_, eval_, truth_); }));

    CLI::App& bench = add("bench", "Time a model on made-up inputs", [this] { cli::bench(job_, bench_); });
    bench.add_option("--batch", bench_.batches, "The batch sizes (1,16,128)")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(at_least_one())
        ->type_name("N,...");
    bench.add_option("--seconds", bench_.seconds, "How long to time each (1)")
        ->check(CLI::Range(0.0, 86400.0).description(""));
    bench.add_flag("--profile", bench_.profile, "Also time each layer");

    add_plan_options(add("inspect", "Show a model's tensors, layers, precisions, kernels and memory",
                         [this] { shows_plan_ ? inspect_plan(job_, architecture_) : inspect(job_); }));

    CLI::App& verify = add("verify", "Check the batch rule, and accuracy against FP32 layer by layer",
                           [this] { cli::verify(job_, verify_); });
    add_data(verify);
    verify.add_option("--expect", verify_.expect, "Also compare with another runtime's outputs, in an .npz")
        ->type_name("FILE");
    verify.add_option("--html", verify_.html, "Also write a page with plots, which holds no weights")
        ->type_name("FILE");
    add_serve();
    app_.add_subcommand("trtexec", "Take a command line of TensorRT's trtexec");  // Only listed: see dispatch().
  }

  int execute(const std::vector<std::string>& arguments) {
    try {
      app_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      const std::string command = app_.get_subcommands().empty() ? "" : app_.get_subcommands()[0]->get_name() + ' ';
      return fail(wrong_usage, fmt::format("{}\n  see: anybatch {}--help", error.what(), command));
    }
    if (!chosen_) return fail(wrong_usage, "no command was given\n\n" + app_.help());
    job_.listener = console_listener(quiet_);
    chosen_();
    return 0;
  }

 private:
  CLI::App& add(const std::string& name, const std::string& help, const std::function<void()>& action) {
    CLI::App& command = *app_.add_subcommand(name, help);
    command.final_callback([this, action] { chosen_ = action; });
    command.add_option("MODEL", job_.model, "An ONNX model or an engine file")->required()->type_name("");
    command.add_flag("--json", job_.json, "Print the result as JSON");
    command.add_flag("-q,--quiet", quiet_, "Print no notes and no progress");
    add_engine_options(command, job_.options);
    return command;
  }

  void add_serve() {
    CLI::App& command = *app_.add_subcommand("serve", "Serve models over HTTP and gRPC, to the clients of Triton");
    const CLI::Option* models = command.add_option("MODEL", "ONNX models or engine files, each named after its file")
                                    ->expected(0, -1)
                                    ->allow_extra_args();
    const CLI::Option* repositories =
        command.add_option("--model-repository", "A folder of models in Triton's layout")->take_all()->type_name("DIR");
    command.add_option("--host", "The address to listen on (127.0.0.1)")->type_name("ADDRESS");
    for (const auto& [flag, help] : {std::pair("--http-port", "The port for HTTP (8000); 0 picks a free one"),
                                     std::pair("--grpc-port", "The port for gRPC (8001)"),
                                     std::pair("--metrics-port", "The port for Prometheus (8002)")}) {
      command.add_option(flag, help)->check(CLI::Range(0, 65535).description(""))->type_name("N");
    }
    command.add_flag("-q,--quiet", quiet_, "Print no notes");
    add_engine_options(command, job_.options);
    command.final_callback([this, &command, models, repositories] {
      if (models->empty() && repositories->empty()) throw CLI::RequiredError("MODEL or --model-repository");
      std::vector<std::string> arguments;
      for (const CLI::Option* option : command.get_options()) {
        for (const std::string& value : option->results())
          arguments.insert(arguments.end(), {option->get_single_name(), value});
      }
      chosen_ = [arguments] { serve(arguments); };
    });
  }

  void add_data(CLI::App& command) {
    command.add_option("DATA", job_.data, "Images, folders, or .npy, .npz or raw files, each as PATH or NAME=PATH")
        ->type_name("");
  }

  void add_plan_options(CLI::App& command) {
    CLI::Option* plan = command.add_flag("--plan", shows_plan_, "Show instead the graph after each pass, and the plan");
    const auto set_target = [this](const std::string& text) {
      const char* end = text.data() + text.size();
      if (!text.starts_with("sm_") || std::from_chars(text.data() + 3, end, architecture_.emplace()).ptr != end)
        throw CLI::ValidationError("--target", "it takes a GPU's architecture, such as sm_90");
    };
    command.add_option("--target", "Plan for this GPU, which need not be there, and show its sources")
        ->each(set_target)
        ->type_name("sm_NN")
        ->needs(plan);
  }

  void add_sample_options(CLI::App& command, RunSettings& settings) {
    add_data(command);
    command.get_option("DATA")->required();
    command.add_option("--labels", settings.labels, "The names of the classes, one a line")->type_name("FILE");
    command.add_option("--batch", settings.batch, "How many samples to read at a time; it changes no result")
        ->check(at_least_one())
        ->type_name("N");
  }

  /// Gives `--detect` first.
  static std::vector<CLI::Option*> add_detect_options(CLI::App& command, RunSettings& settings,
                                                      const std::string& help) {
    DetectOptions& options = settings.detect_options;
    std::vector added = {
        command.add_option("--detect", options.head, help)
            ->check(CLI::IsMember(std::vector<std::string>(head_names.begin(), head_names.end())))
            ->each([&settings](const std::string&) { settings.detect = true; })
            ->type_name("[HEAD]"),
        command.add_option("--score-threshold", options.score_threshold,
                           fmt::format("The lowest score to keep ({})", options.score_threshold)),
        command.add_option("--iou-threshold", options.iou_threshold,
                           "The most that boxes of a class may overlap (0.45)"),
        command.add_option("--max-detections", options.max_detections, "The most boxes for an image (300)"),
        command.add_option("--classes", options.classes,
                           "How many classes the model has, where its outputs do not tell")};
    for (CLI::Option* option : added) option->group("Detection");
    return added;
  }

  void add_eval_options(CLI::App& command) {
    add_sample_options(command, eval_);
    command
        .add_option(
            "--truth", truth_,
            "A table of files and classes, or COCO annotations; by default the folders in DATA name the classes")
        ->type_name("FILE");
    add_detect_options(command, eval_, "The kind of head, where the outputs do not tell");
  }

  void add_run_options(CLI::App& command) {
    add_sample_options(command, run_);
    command
        .add_option("-o,--output", job_.output, "Write the outputs to an .npz or .npy; with --detect, to COCO .json")
        ->type_name("FILE");
    CLI::Option* top = command.add_option("--top", run_.top, "Print the N classes with the highest scores")
                           ->check(at_least_one())
                           ->type_name("N");
    command.add_flag("--softmax", run_.softmax, "Turn those scores into probabilities")->needs(top);
    command.add_flag("--skip-bad", run_.skip_bad, "Warn of an unreadable image and go on without it");

    std::vector<CLI::Option*> detection = add_detect_options(command, run_, "Give boxes in each image's own pixels");
    CLI::Option* detect = detection.front()->excludes(top);
    detection.push_back(command.add_option("--draw", run_.draw, "Write the images with their boxes to a folder")
                            ->type_name("DIR")
                            ->group("Detection"));
    for (CLI::Option* option : std::span(detection).subspan(1)) option->needs(detect);
    command.parse_complete_callback([this] {
      const std::string extension = job_.output.extension();
      if (!job_.output.empty() && (run_.detect ? extension != ".json" : extension != ".npz" && extension != ".npy")) {
        throw CLI::ValidationError("--output", "the name must end in .npz or .npy, or in .json with --detect");
      }
      if (!run_.labels.empty() && !run_.detect && run_.top == 0)
        throw CLI::RequiresError("--labels", "--top or --detect");
    });
  }

  CLI::App app_{"Compiles an ONNX model into a fast engine that runs at any batch size.", "anybatch"};
  Job job_;
  bool quiet_ = false;
  bool shows_plan_ = false;
  std::optional<int> architecture_;
  RunSettings run_;
  // Precision is wanted at every recall, so even faint boxes count.
  RunSettings eval_{.detect_options = {.score_threshold = 0.001F}};
  std::filesystem::path truth_;
  BenchSettings bench_;
  VerifySettings verify_;
  std::function<void()> chosen_;
};

int dispatch(std::vector<std::string> words) {
  if (words.size() > 1 && words[1] == "trtexec") words.erase(words.begin());
  if (std::filesystem::path(words.at(0)).filename() == "trtexec") return trtexec(words) ? 0 : failure;
  // The head's name may be left out, and then the word after --detect is not its value.
  const auto detect = std::ranges::find(words, "--detect");
  if (detect != words.end() && (detect + 1 == words.end() || std::ranges::count(head_names, detect[1]) == 0))
    *detect += "=auto";
  return CommandLine().execute({words.begin() + 1, words.end()});
}

}  // namespace
}  // namespace anybatch::cli

int main(int argc, char** argv) {
  namespace cli = anybatch::cli;
  try {
    return cli::dispatch({argv, argv + argc});
  } catch (const std::bad_alloc&) {
    return cli::fail(cli::failure, "out of memory\n  hint: a smaller --batch or --max-memory needs less");
  } catch (const std::exception& error) {
    return cli::fail(cli::failure, error.what());
  }
}
