// What the reports' files share.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait::tools {

// As text in XML or HTML, within an element or an attribute.
std::string Markup(std::string_view text);

// A page that needs no other file, and runs no script. `body` is markup already.
std::string Page(std::string_view title, std::string_view body);
// Names beside their values.
std::string FactTable(const std::vector<std::pair<std::string, std::string>>& facts);

// The file's extension, folded. Throws unless the file can be written.
std::string CheckReportPath(const std::string& path);
void WriteReport(const std::string& path, std::string_view contents);

}  // namespace plait::tools
