// Keeping secrets out of what a run prints and reports, since reports get published.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace plait::conformance {

// A secret is the value of a variable or setting whose name suggests one, as TOKEN and api_key do,
// or the user and password in a URL.
class Secrets {
 public:
  // Learns those in this process's environment and in the groups' options.
  explicit Secrets(std::string_view options);

  // Replaces the learned secrets wherever they stand, and others where a name or a URL shows them.
  std::string Hide(std::string text) const;
  std::string HideValue(std::string_view name, std::string value) const;

 private:
  void LearnSetting(std::string_view setting);
  void Learn(std::string_view secret);

  std::vector<std::string> known_;  // Longest first, since one may contain another.
};

}  // namespace plait::conformance
