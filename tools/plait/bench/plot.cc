#include "tools/plait/bench/plot.h"

#include <array>
#include <cmath>
#include <set>
#include <sstream>

#include "tools/support/report.h"

namespace plait::tools {
namespace {

constexpr int kLeft = 64;
constexpr int kRight = 520;
constexpr int kTop = 36;
constexpr int kBottom = 290;
constexpr int kLegendLine = 18;
constexpr int kLabelRoom = 56;
// Okabe and Ito's, which the color-blind can tell apart.
constexpr std::array kColors{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000"};

struct Axis {
  double Place(double value) const {
    const double part = high > low ? std::log(value / low) / std::log(high / low) : 0.5;
    return std::round(from + part * (to - from));
  }

  double low;
  double high;
  int from;
  int to;
};

void DrawGrid(std::ostream& svg, const Axis& x, const Axis& y, const std::set<uint64_t>& sizes) {
  const int decades = static_cast<int>(std::lround(std::log10(y.high / y.low)));
  for (int decade = 0; decade <= decades; ++decade) {
    const double value = y.low * std::pow(10, decade);
    svg << "<path stroke='#ddd' d='M" << kLeft << " " << y.Place(value) << "H" << kRight
        << "'/><text text-anchor='end' x='" << kLeft - 6 << "' y='" << y.Place(value) + 4 << "'>"
        << value << "</text>\n";
  }
  double labelled = -kLabelRoom;
  for (const uint64_t bytes : sizes) {
    const double at = x.Place(static_cast<double>(bytes));
    if (at - labelled < kLabelRoom) continue;
    labelled = at;
    svg << "<path stroke='#ddd' d='M" << at << " " << kTop << "V" << kBottom
        << "'/><text text-anchor='middle' x='" << at << "' y='" << kBottom + 18 << "'>"
        << SizeText(bytes) << "</text>\n";
  }
}

void DrawSeries(std::ostream& svg, const Axis& x, const Axis& y, const Series& series, int index) {
  const char* const color = kColors[index % kColors.size()];
  const int legend = kBottom + 42 + index * kLegendLine;
  std::ostringstream line;
  svg << "<g fill='" << color << "'>";
  for (const auto& [bytes, value] : series.by_bytes) {
    if (bytes == 0 || value <= 0) continue;
    const double at = x.Place(static_cast<double>(bytes));
    line << (line.view().empty() ? "M" : "L") << at << " " << y.Place(value);
    svg << "<circle r='3.5' cx='" << at << "' cy='" << y.Place(value) << "'><title>"
        << Markup(series.name) << ", " << SizeText(bytes) << ": " << value << "</title></circle>";
  }
  svg << "</g><path fill='none' stroke-width='2' stroke='" << color << "' stroke-dasharray='"
      << (index < std::ssize(kColors) ? "none" : "5 3") << "' d='" << line.view() << "M" << kLeft
      << " " << legend - 4 << "h24'/><text x='" << kLeft + 30 << "' y='" << legend << "'>"
      << Markup(series.name) << "</text>\n";
}

}  // namespace

std::string SizeText(uint64_t bytes) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB"};
  size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return std::to_string(bytes) + kUnits[unit];
}

std::string Plot(const std::string& title, const std::vector<Series>& all) {
  std::set<uint64_t> sizes;
  std::set<double> values;
  for (const Series& series : all) {
    for (const auto& [bytes, value] : series.by_bytes) {
      if (bytes == 0 || value <= 0) continue;
      sizes.insert(bytes);
      values.insert(value);
    }
  }
  if (sizes.empty()) return "";
  const Axis x{static_cast<double>(*sizes.begin()), static_cast<double>(*sizes.rbegin()), kLeft,
               kRight};
  const Axis y{std::pow(10, std::floor(std::log10(*values.begin()))),
               std::pow(10, std::floor(std::log10(*values.rbegin())) + 1), kBottom, kTop};
  std::ostringstream svg;
  svg.precision(9);
  svg << "<svg xmlns='http://www.w3.org/2000/svg' role='img' font-size='12' viewBox='0 0 560 "
      << kBottom + 42 + all.size() * kLegendLine << "'><text font-size='14' font-weight='bold' x='"
      << kLeft << "' y='20'>" << Markup(title) << "</text>\n";
  DrawGrid(svg, x, y, sizes);
  for (int index = 0; index < std::ssize(all); ++index) DrawSeries(svg, x, y, all[index], index);
  return svg.str() + "</svg>\n";
}

}  // namespace plait::tools
