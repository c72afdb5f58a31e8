#include <unistd.h>

#include <system_error>

#include "base/error.hpp"
#include "cli/commands.hpp"

namespace anybatch::cli {

void serve(std::vector<std::string> arguments) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("anybatch-server");
  std::vector<char*> words = {program.data()};
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  execv(program.c_str(), words.data());
  throw Error(ErrorKind::bad_file,
              fmt::format("cannot start '{}': {}", program, std::generic_category().message(errno)),
              "keep it in the folder of the command");
}

}  // namespace anybatch::cli
