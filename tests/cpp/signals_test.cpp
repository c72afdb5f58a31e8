#include "base/system/signals.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "base/system/files.hpp"

namespace anybatch {
namespace {

namespace fs = std::filesystem;

TEST(SignalsDeathTest, AHeldSignalEndsTheProcessAfterwards) {
  const auto interrupted = [] {
    const HeldSignals outer;
    {
      const HeldSignals inner;
      std::raise(SIGTERM);
    }
    std::fputs("tidied up", stderr);
  };
  EXPECT_EXIT(interrupted(), testing::KilledBySignal(SIGTERM), "tidied up");
}

TEST(SignalsDeathTest, AChildThatIsForkedDuringAHoldDoesNotWait) {
  const HeldSignals held;
  EXPECT_EXIT(std::raise(SIGTERM), testing::KilledBySignal(SIGTERM), "");
}

TEST(SignalsDeathTest, AnInterruptedWriteLeavesOneWholeFile) {
  const fs::path folder = fs::path(testing::TempDir()) / ("anybatch-signals-" + std::to_string(getpid()));
  fs::create_directories(folder);
  write_atomically(folder / "file", "whole");
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const auto interrupt = [&](const fs::path& draft) {
      std::raise(signal);
      fs::copy_file(folder / "file", draft, fs::copy_options::overwrite_existing);
    };
    EXPECT_EXIT((std::signal(signal, SIG_DFL), write_atomically(folder / "file", interrupt)),
                testing::KilledBySignal(signal), "");
    EXPECT_EQ(read_file(folder / "file"), "whole");
  }
  EXPECT_EQ(fs::remove_all(folder), 2);
}

}  // namespace
}  // namespace anybatch
