#include "memopt/Report/ReportPage.h"

#include "memopt/Report/MemoryReport.h"
#include "memopt/Report/MemoryTrace.h"
#include "memopt/Support/Module.h"

#include "llvm/Support/JSON.h"

using namespace mlir;

namespace memopt {

/// The text of a file of page/, by its name without the extension.
std::string_view getPageText(std::string_view name);

namespace {

namespace json = llvm::json;

json::Array listVariables(ModuleOp planned) {
  json::Array variables;
  for (graph::VariableOp variable : planned.getOps<graph::VariableOp>())
    if (!variable.getOnHost())
      variables.push_back(
          json::Object{{"name", inUtf8(variable.getSymName())},
                       {"category", exec::categoryOf(variable)},
                       {"bytes", alignSize(bytesOf(variable.getType()))}});
  return variables;
}

void addTrace(exec::EntryOp entry, json::Object &data) {
  const MemoryTrace trace(entry);
  json::Array spans;
  for (MemoryTrace::Span span : trace.spans)
    spans.push_back(
        json::Object{{"name", inUtf8(labelOf(span.buffer))},
                     {"category", inUtf8(span.buffer.getCategory())},
                     {"offset", span.buffer.getOffset()},
                     {"bytes", span.bytes},
                     {"first", span.first},
                     {"end", span.end}});
  data["spans"] = std::move(spans);
  data["times"] = json::Array(trace.times);
  data["peak_launch"] = trace.peakLaunch;
}

std::string describe(ModuleOp planned, ArrayRef<Footprint> sweep) {
  const MemoryReport report(planned);
  std::string text;
  llvm::raw_string_ostream stream(text);
  report.printJson(stream);
  json::Value parsed = llvm::cantFail(json::parse(text));
  json::Object &data = *parsed.getAsObject();
  data["model"] = inUtf8(getText(planned, attributes::kModelName));
  data["options"] = inUtf8(getText(planned, attributes::kOptions));
  data["graph_bytes"] =
      Target::of(planned).overheadOf(report.launches, report.hostBytes);
  data["variables"] = listVariables(planned);
  if (const auto entries = planned.getOps<exec::EntryOp>(); !entries.empty())
    addTrace(*entries.begin(), data);
  data["levers"] = json::Array(
      llvm::map_range(report.savings, [](const Saving &saving) -> json::Value {
        return json::Object{{"name", saving.lever},
                            {"bytes", saving.bytes},
                            {"seconds", saving.seconds},
                            {"remark", saving.remark}};
      }));
  data["sweep"] = json::Array(
      llvm::map_range(sweep, [](const Footprint &point) -> json::Value {
        return json::Object{{"bytes", point.bytes}, {"seconds", point.seconds}};
      }));
  text.clear();
  stream << parsed;
  return text;
}

} // namespace

void printReportPage(ModuleOp planned, ArrayRef<Footprint> sweep,
                     raw_ostream &out) {
  const auto [front, back] = StringRef(getPageText("Page")).split("</body>");
  out << front << R"(<script id="data" type="application/json">)";
  // A name in the model must not end the script.
  for (const char letter : describe(planned, sweep))
    out << (letter == '<' ? StringRef("\\u003c") : StringRef(&letter, 1));
  out << "</script>\n<script>\n"
      << getPageText("Charts") << getPageText("Sections")
      << "</script>\n</body>" << back;
}

} // namespace memopt
