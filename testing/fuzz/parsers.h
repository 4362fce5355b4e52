// Every parser of ours that reads bytes from outside the process.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace plait::fuzz {

struct Parser {
  const char* name;
  // May throw what the real caller would catch, and nothing else.
  void (*parse)(std::string_view input);
  // Well-formed inputs to start from.
  std::vector<std::string> (*seeds)();
};

// Code outside testing/ appends its own parsers, from a static initializer.
std::vector<Parser>& Parsers();

// The input's first byte chooses the parser. False if the parser refused it.
bool Feed(std::string_view input);

}  // namespace plait::fuzz
