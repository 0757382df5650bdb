#include "format/Program.h"

#include "base/Checksum.h"
#include "base/Error.h"
#include "base/Files.h"
#include "format/Migrate.h"
#include "format/Verify.h"

#include <algorithm>
#include <charconv>

namespace memopt {
namespace {

using Instructions = decltype(Entry::instructions);

void addSteps(const Instructions &instructions, int64_t turn, bool unrolls,
              std::vector<Step> &steps) {
  for (const auto &instruction : instructions) {
    const format::LoopT *loop = instruction->operation.AsLoop();
    if (!loop)
      steps.push_back({instruction->operation.AsLaunch(), turn});
    for (int64_t inner = 0; loop && inner < (unrolls ? loop->count : 1);
         ++inner)
      addSteps(loop->instructions, inner, unrolls, steps);
  }
}

} // namespace

std::string serializeProgram(const Program &program) {
  flatbuffers::FlatBufferBuilder builder;
  format::FinishProgramBuffer(builder,
                              format::Program::Pack(builder, &program));
  return appendChecksum(
      {reinterpret_cast<const char *>(builder.GetBufferPointer()),
       builder.GetSize()});
}

Program parseProgram(std::string_view bytes, const std::string &name) {
  if (bytes.size() < 8 || bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !format::ProgramBufferHasIdentifier(bytes.data()))
    fail(name, " is not a memopt program; memopt-compile makes one");
  constexpr uint32_t kMaxDepth = 64;
  // More would mean that tables are shared, and each use is unpacked.
  const auto mostTables = static_cast<uint32_t>(bytes.size() / 4);
  flatbuffers::Verifier verifier(
      reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size(), kMaxDepth,
      mostTables);
  if (!format::VerifyProgramBuffer(verifier))
    fail(name, " is cut short or corrupt");
  const format::Program *stored = format::GetProgram(bytes.data());
  if (stored->version() > kProgramVersion)
    fail(name, " has format version ", stored->version(),
         ", and this memopt reads up to version ", kProgramVersion);
  if (!stripChecksum(bytes))
    fail(name, " is cut short or corrupt: its checksum does not match");
  Program program;
  stored->UnPackTo(&program);
  try {
    migrateProgram(program);
    verifyProgram(program);
  } catch (const Error &error) {
    fail(name, " is corrupt: ", error.what());
  }
  return program;
}

Program loadProgram(const std::filesystem::path &path) {
  return parseProgram(MappedFile(path).text(), concat(path));
}

int64_t roundToPages(int64_t bytes) {
  return checkedSum(bytes, kPageBytes - 1) / kPageBytes * kPageBytes;
}

int64_t bytesOf(const Variable &variable) {
  return checkedProduct(variable.share > 0 ? variable.share
                                           : countElements(variable.shape),
                        sizeOf(variable.dtype));
}

int64_t bytesOf(const View &view) {
  return checkedProduct(countElements(view.shape), sizeOf(view.dtype));
}

int64_t extentOf(const View &view) {
  int64_t extent = 1;
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    extent = checkedSum(
        extent, checkedProduct(view.shape[axis] - 1, view.strides[axis]));
  return extent;
}

bool isDense(const View &view) {
  int64_t expected = 1;
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected)
      return false;
    expected *= view.shape[axis];
  }
  return true;
}

bool isParameter(const Variable &variable) {
  return variable.role == Role::Trained || variable.role == Role::Frozen;
}

std::vector<std::string> namesOf(const Variable &variable) {
  std::vector<std::string> names = variable.aliases;
  names.insert(names.begin(), variable.name);
  return names;
}

const Variable *findVariable(const Program &program, std::string_view name) {
  for (const auto &variable : program.variables)
    if (variable->name == name)
      return variable.get();
  return nullptr;
}

std::vector<bool> findWrittenVariables(const Program &program) {
  std::vector<bool> written(program.variables.size());
  for (const auto &entry : program.entries)
    for (const Launch *launch : launchesOf(*entry))
      for (const auto &output : launch->outputs)
        if (const int32_t index = entry->buffers.at(output->buffer)->variable;
            index >= 0)
          written[index] = true;
  return written;
}

bool hasAdapters(const Program &program) {
  return program.model && !program.model->adapters.empty();
}

const LowRank *findLowRank(const Program &program, const Variable &variable) {
  if (program.model)
    for (const auto &layer : program.model->adapters)
      if (layer->down == variable.name || layer->up == variable.name)
        return layer.get();
  return nullptr;
}

std::vector<Step> stepsOf(const Entry &entry) {
  std::vector<Step> steps;
  addSteps(entry.instructions, 0, /*unrolls=*/true, steps);
  return steps;
}

std::vector<Launch *> launchesOf(const Entry &entry) {
  std::vector<Step> steps;
  addSteps(entry.instructions, 0, /*unrolls=*/false, steps);
  std::vector<Launch *> launches(steps.size());
  std::ranges::transform(steps, launches.begin(), &Step::launch);
  return launches;
}

const Entry &findBucket(const Program &program, const Entry &entry,
                        int64_t length) {
  const Entry *best = &entry;
  int64_t shortest = INT64_MAX;
  for (const auto &other : program.entries) {
    if (other.get() == &entry || entries::kindOf(other->name) != entry.name)
      continue;
    const std::string &name = other->name;
    int64_t own = 0;
    std::from_chars(name.data() + name.find('/') + 1, name.data() + name.size(),
                    own);
    if (own >= length && own < shortest) {
      best = other.get();
      shortest = own;
    }
  }
  return *best;
}

bool isStreamed(const Entry &entry) {
  return std::ranges::any_of(entry.outputs,
                             [](const auto &port) { return port->streamed; });
}

std::vector<const View *> viewsOf(const Launch &launch) {
  std::vector<const View *> views;
  for (const auto *group : {&launch.inputs, &launch.outputs})
    for (const auto &view : *group)
      views.push_back(view.get());
  if (launch.workspace)
    views.push_back(launch.workspace.get());
  return views;
}

} // namespace memopt
