#include "testing/conformance/runner/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>

#include "tools/support/arguments.h"

namespace plait::conformance {
namespace {

constexpr std::string_view kHidden = "(hidden)";

bool IsPartOfName(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; }

bool IsSecretWord(std::string_view word) {
  constexpr std::array kParts{"secret",     "token",    "passw",  "passphrase",
                              "credential", "authoriz", "cookie", "signature"};
  constexpr std::array kWords{"pass", "pwd", "auth", "creds", "psk", "sig", "jwt", "keys"};
  // InfiniBand's partition, queue and remote keys are settings.
  constexpr std::array kHarmless{"pkey", "qkey", "rkey"};
  return std::ranges::any_of(kParts, [&](auto part) { return word.find(part) != word.npos; }) ||
         std::ranges::count(kWords, word) != 0 ||
         (word.ends_with("key") && std::ranges::count(kHarmless, word) == 0);
}

bool IsSecret(std::string_view name, std::string_view value) {
  constexpr std::array kSwitches{"", "0", "1", "on", "off", "true", "false", "yes", "no"};
  if (name == "PWD" || std::ranges::count(kSwitches, tools::Fold(value)) != 0) return false;
  std::string words = tools::Fold(name);
  std::ranges::replace_if(words, [](unsigned char c) { return std::isalpha(c) == 0; }, ' ');
  std::istringstream list(words);
  for (std::string word; list >> word;) {
    if (IsSecretWord(word)) return true;
  }
  return false;
}

// The user and password of a URL, given what follows its "://".
std::string_view CredentialsAt(std::string_view rest) {
  rest = rest.substr(0, rest.find_first_of(" \t\n\""));
  const size_t at = rest.rfind('@');
  // A password may hold a slash, but an at sign after a host and a slash belongs to the path.
  const bool in_path = rest.find('/') < std::min(at, rest.find(':'));
  return rest.substr(0, at == std::string_view::npos || in_path ? 0 : at);
}

// The value after the equals sign at `equals`, if it is a secret.
std::string_view SecretValueAt(std::string_view text, size_t equals) {
  const size_t name_end = text.substr(0, equals).find_last_not_of(" \"'") + 1;
  size_t name = name_end;
  while (name > 0 && IsPartOfName(text[name - 1])) --name;
  std::string_view value = text.substr(equals + 1);
  value.remove_prefix(std::min(value.find_first_not_of(' '), value.size()));
  const bool quoted = value.starts_with('"') || value.starts_with('\'');
  value = value.substr(quoted ? 1 : 0);
  value = value.substr(0, value.find_first_of(quoted ? "\"'\n" : ",;& \t\n\"'"));
  return IsSecret(text.substr(name, name_end - name), value) ? value : std::string_view();
}

// In order, and without overlap.
std::vector<std::string_view> EvidentSecrets(std::string_view text) {
  std::vector<std::string_view> secrets;
  for (size_t at = 0; at < text.size(); ++at) {
    std::string_view secret;
    if (text.substr(at).starts_with("://")) secret = CredentialsAt(text.substr(at + 3));
    if (text[at] == '=') secret = SecretValueAt(text, at);
    if (secret.empty()) continue;
    secrets.push_back(secret);
    at = secret.end() - text.begin() - 1;
  }
  return secrets;
}

}  // namespace

Secrets::Secrets(std::string_view options) {
  std::string settings(options);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    LearnSetting(variable);
    if (variable.starts_with("PLAIT_OPTIONS=")) {
      settings.append(",").append(variable.substr(variable.find('=') + 1));
    }
  }
  std::istringstream list(settings);
  for (std::string setting; std::getline(list, setting, ',');) LearnSetting(setting);
  std::ranges::sort(known_, std::greater(), &std::string::size);
}

void Secrets::LearnSetting(std::string_view setting) {
  const size_t equals = setting.find('=');
  const std::string_view value = setting.substr(equals + 1);
  if (IsSecret(setting.substr(0, equals), value)) Learn(value);
  for (const std::string_view secret : EvidentSecrets(value)) {
    Learn(secret);
    Learn(secret.substr(secret.find(':') + 1));
  }
}

// A very short word or a small number also stands in much innocent text, and is hidden only beside
// its name.
void Secrets::Learn(std::string_view secret) {
  secret.remove_prefix(std::min(secret.find_first_not_of(" \t\n"), secret.size()));
  secret = secret.substr(0, secret.find_last_not_of(" \t\n") + 1);
  const bool is_number = secret.find_first_not_of("0123456789") == std::string_view::npos;
  if (secret.size() >= (is_number ? 7 : 4)) known_.emplace_back(secret);
}

std::string Secrets::Hide(std::string text) const {
  for (const std::string& secret : known_) {
    for (size_t at = 0; (at = text.find(secret, at)) != std::string::npos; at += kHidden.size()) {
      text.replace(at, secret.size(), kHidden);
    }
  }
  std::string hidden;
  std::string_view rest = text;
  for (const std::string_view secret : EvidentSecrets(text)) {
    hidden.append(rest.begin(), secret.begin()).append(kHidden);
    rest = {secret.end(), rest.end()};
  }
  return hidden.append(rest);
}

std::string Secrets::HideValue(std::string_view name, std::string value) const {
  return IsSecret(name, value) ? std::string(kHidden) : Hide(std::move(value));
}

}  // namespace plait::conformance
