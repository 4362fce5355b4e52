// What the reports of `plait bench` and `plait conform` share.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait::tools {

// "Xeon 6338, 64 of 128 processors, 512 GiB, Linux 6.1.0 x86_64"
std::string DescribeMachine();
// "2026-01-31T09:00:00Z"
std::string TimeNow();

// Escaped, as text in XML or HTML, within an element or an attribute.
std::string Markup(std::string_view text);

// A page that needs no other file, and runs no script. `body` is markup already.
std::string Page(std::string_view title, std::string_view body);
// Names beside their values.
std::string FactTable(const std::vector<std::pair<std::string, std::string>>& facts);

// The file's extension, folded. Throws unless the file can be written.
std::string CheckReportPath(const std::string& path);
void WriteReport(const std::string& path, std::string_view contents);

}  // namespace plait::tools
