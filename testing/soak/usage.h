// What a process holds.
#pragma once

#include <malloc.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include <gtest/gtest.h>

#include "testing/harness/ranks.h"

namespace plait::testing {

struct Usage {
  static Usage Now() {
    const auto entries = [](const char* path) {
      return std::distance(std::filesystem::directory_iterator(path), {});
    };
    int64_t mappings = 0;
    std::ifstream maps("/proc/self/maps");
    // A sanitizer maps anonymous memory as it goes: TSan, for each thread that has ever started.
    for (std::string line; std::getline(maps, line);) {
      if (!kSanitized || line.find('/') != std::string::npos) ++mappings;
    }
    const auto heap = mallinfo2();
    return {static_cast<int64_t>(heap.uordblks + heap.hblkhd), mappings, entries("/proc/self/fd"),
            entries("/proc/self/task")};
  }

  // The slack is for what is made once, on first need, for a thread that is just ending, and for
  // the one group, of 40 KB, that the progress thread may be looking at.
  void ExpectNoGrowth(const Usage& now = Now(), int64_t heap_slack = 65536) const {
    EXPECT_LE(now.heap_bytes, heap_bytes + heap_slack);
    EXPECT_LE(now.mappings, mappings + 8);
    EXPECT_LE(now.descriptors, descriptors + 3);
    EXPECT_LE(now.threads, threads + 2);
  }

  int64_t heap_bytes;
  int64_t mappings;
  int64_t descriptors;
  int64_t threads;
};

}  // namespace plait::testing
