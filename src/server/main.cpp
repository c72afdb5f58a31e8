// The program that `anybatch serve` becomes. It is apart from the library, since a process that loads a second copy of
// libprotobuf crashes. Its arguments have been checked, and come as pairs of a flag's name and its value.
#include <sys/resource.h>

#include <csignal>
#include <thread>

#include "server/log.hpp"
#include "server/models/repository.hpp"
#include "server/routes/routes.hpp"
#include "server/transport/port.hpp"

namespace anybatch::server {
namespace {

struct Arguments {
  Arguments(int count, char** words) {
    for (int i = 1; i + 1 < count; i += 2) {
      const std::string name = words[i];
      if (name == "MODEL") {
        files.emplace_back(words[i + 1]);
      } else if (name == "model-repository") {
        repositories.emplace_back(words[i + 1]);
      } else if (name == "quiet") {
        is_quiet = true;
      } else if (addresses.contains(name)) {
        addresses[name] = words[i + 1];
      } else {
        options.set(name, words[i + 1]);
      }
    }
  }

  Port port(const std::string& flag) const { return {addresses.at("host"), addresses.at(flag), flag}; }

  std::vector<std::filesystem::path> files;
  std::vector<std::filesystem::path> repositories;
  std::map<std::string, std::string> addresses = {
      {"host", "127.0.0.1"}, {"http-port", "8000"}, {"grpc-port", "8001"}, {"metrics-port", "8002"}};
  Options options;
  bool is_quiet = false;
};

Catalogue load_models(const Arguments& arguments) {
  Catalogue catalogue;
  for (const std::filesystem::path& file : arguments.files) {
    if (std::filesystem::is_directory(file)) {
      throw Error(ErrorKind::bad_file, fmt::format("'{}' is a folder", file.string()), "give it as --model-repository");
    }
    catalogue.add({.name = file.stem(), .file = file, .options = arguments.options});
  }
  for (const std::filesystem::path& folder : arguments.repositories)
    add_repository(catalogue, folder, arguments.options);
  if (catalogue.all().empty()) {
    throw Error(ErrorKind::bad_file, "there is no model to serve", "a repository holds each as NAME/1/model.onnx");
  }
  if (arguments.is_quiet) return catalogue;
  for (const Model* model : catalogue.all()) {
    log("note", fmt::format("model '{}', version {}, runs on {}", model->settings().name, model->settings().version,
                            model->engine().report().device));
  }
  return catalogue;
}

/// A second signal of the same kind ends the process at once.
void stop_on_signals() {
  stopping();
  struct sigaction action {};
  action.sa_handler = [](int) { stopping().set(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int number : {SIGTERM, SIGINT}) sigaction(number, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
}

/// The usual soft limit is below the number of connections.
void allow_all_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void serve(const Arguments& arguments) {
  const Port http = arguments.port("http-port");
  const Port grpc = arguments.port("grpc-port");
  const Port metrics = arguments.port("metrics-port");
  const Catalogue catalogue = load_models(arguments);
  allow_all_descriptors();
  stop_on_signals();
  for (const Port* port : {&grpc, &metrics, &http}) port->open();
  fmt::print("serving HTTP on {}, gRPC on {} and metrics on {}\n", http.address(), grpc.address(), metrics.address());
  std::fflush(stdout);

  const GrpcRouter router = std::bind_front(grpc_method, std::cref(catalogue));
  Workers calls(limits::calls);
  const auto accept_http = [](const Port& port, const HttpHandler& handler) {
    port.accept([&](const Connection& connection) { serve_http(connection, handler); }, http_when_full());
  };
  const std::jthread grpc_thread(
      [&] { grpc.accept([&](const Connection& connection) { serve_grpc(connection, router, calls); }, {}); });
  const std::jthread metrics_thread([&] {
    accept_http(metrics, [&](const HttpRequest& request, const Client&) { return answer_metrics(catalogue, request); });
  });
  accept_http(http, std::bind_front(answer_http, std::cref(catalogue)));
}

}  // namespace
}  // namespace anybatch::server

int main(int argc, char** argv) {
  namespace server = anybatch::server;
  try {
    server::serve({argc, argv});
    return 0;
  } catch (const anybatch::Error& error) {
    server::log("error", server::one_line(error));
  } catch (const std::exception& error) {
    server::log("error", error.what());
  }
  return 1;
}
