// Cuts a rank's output into whole, labelled lines, so that those of different ranks do not mix.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>

namespace plait::tools {

class Labeler {
 public:
  explicit Labeler(std::string label) : label_(std::move(label)) {}

  // The lines that `data` completes, each with the label. `stream` is 1 or 2.
  std::string Add(int stream, std::string_view data) {
    std::string& line = lines_[stream - 1];
    std::string complete;
    const auto emit = [&] { complete.append(label_).append(std::exchange(line, {})); };
    for (const char c : data) {
      // A carriage return ends a line too, or a progress bar would never show.
      const bool after_return = !line.empty() && line.back() == '\r';
      if (after_return && c != '\n') emit();
      line += c;
      if (c == '\n' || line.size() >= kLongestLine) emit();
    }
    return complete;
  }
  std::string Finish(int stream) { return lines_[stream - 1].empty() ? "" : Add(stream, "\n"); }

 private:
  static constexpr size_t kLongestLine = 65536;

  std::string label_;
  std::array<std::string, 2> lines_;
};

}  // namespace plait::tools
