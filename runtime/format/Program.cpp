#include "format/Program.h"

#include "format/Error.h"
#include "format/Files.h"

#include <algorithm>

namespace memopt {
namespace {

void require(bool holds, std::string_view rule) {
  if (!holds)
    fail(rule);
}

void verifyVariable(const Variable &variable, const Program &program) {
  require(variable.role <= Role::MAX, "a variable has an unknown role");
  require(variable.offset >= 0 && variable.offset % kAlignment == 0 &&
              checkedSum(variable.offset, bytesOf(variable)) <=
                  program.persistent_bytes,
          "a variable lies outside the persistent region");
  require(variable.role != Role::Constant ||
              std::ssize(variable.data) == bytesOf(variable),
          "a constant's data does not match its shape");
}

void verifyBuffer(const format::BufferT &buffer, const Program &program) {
  if (buffer.variable >= 0) {
    require(buffer.variable < std::ssize(program.variables),
            "a buffer names a variable that does not exist");
    const Variable &variable = *program.variables[buffer.variable];
    require(buffer.offset == variable.offset &&
                buffer.size == bytesOf(variable),
            "a buffer does not match its variable");
    return;
  }
  require(buffer.size >= 0 && buffer.offset >= program.persistent_bytes &&
              buffer.offset % kAlignment == 0 &&
              checkedSum(buffer.offset, buffer.size) <= program.arena_bytes,
          "a buffer lies outside the transient region");
}

void verifyView(const View &view, const Entry &entry) {
  require(view.shape.size() == view.strides.size() && view.offset >= 0 &&
              countElements(view.shape) > 0,
          "a view is malformed");
  int64_t last = view.offset;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    require(view.strides[axis] >= 0, "a view has a negative stride");
    last = checkedSum(last,
                      checkedProduct(view.shape[axis] - 1, view.strides[axis]));
  }
  const int64_t end = checkedProduct(checkedSum(last, 1), sizeOf(view.dtype));
  if (view.buffer == kSequence)
    return;
  require(view.buffer >= 0 && view.buffer < std::ssize(entry.buffers),
          "a view names a buffer that does not exist");
  require(end <= entry.buffers[view.buffer]->size,
          "a view reaches outside its buffer");
}

void verifyStored(const View &view, const Entry &entry) {
  verifyView(view, entry);
  require(view.buffer != kSequence && isDense(view),
          "a result or a port is not a dense buffer");
}

void verifyLaunch(const Launch &launch, const Entry &entry,
                  const Program &program) {
  for (const auto &input : launch.inputs) {
    verifyView(*input, entry);
    require(input->buffer != kSequence || launch.body,
            "a kernel that is not fused reads the index sequence");
  }
  for (const auto &output : launch.outputs)
    verifyStored(*output, entry);
  if (launch.workspace)
    verifyStored(*launch.workspace, entry);
  for (const auto &dispatch : launch.dispatches)
    require(dispatch->module_index >= 0 &&
                dispatch->module_index < std::ssize(program.modules),
            "a launch names a module that does not exist");
}

void verifyProgram(const Program &program) {
  require(program.persistent_bytes >= 0 &&
              program.persistent_bytes <= program.arena_bytes,
          "the persistent region is larger than the arena");
  for (const auto &variable : program.variables)
    verifyVariable(*variable, program);
  for (const auto &entry : program.entries) {
    for (const auto &buffer : entry->buffers)
      verifyBuffer(*buffer, program);
    for (const auto *ports : {&entry->inputs, &entry->outputs})
      for (const auto &port : *ports)
        verifyStored(*port->view, *entry);
    for (const auto &instruction : entry->instructions) {
      const Launch *launch = instruction->operation.AsLaunch();
      require(launch != nullptr, "an instruction is of an unknown kind");
      verifyLaunch(*launch, *entry, program);
    }
  }
}

const format::AttributeT *findAttribute(const Launch &launch,
                                        std::string_view name) {
  for (const auto &attribute : launch.attributes)
    if (attribute->name == name)
      return attribute.get();
  return nullptr;
}

} // namespace

std::string serializeProgram(const Program &program) {
  flatbuffers::FlatBufferBuilder builder;
  format::FinishProgramBuffer(builder,
                              format::Program::Pack(builder, &program));
  return {reinterpret_cast<const char *>(builder.GetBufferPointer()),
          builder.GetSize()};
}

Program parseProgram(std::string_view bytes, const std::string &name) {
  if (bytes.size() < 8 || bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !format::ProgramBufferHasIdentifier(bytes.data()))
    fail(name, " is not a memopt program; memopt-compile makes one");
  constexpr uint32_t kMaxDepth = 64;
  constexpr uint32_t kMaxTables = 100'000'000;
  flatbuffers::Verifier verifier(
      reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size(), kMaxDepth,
      kMaxTables);
  if (!format::VerifyProgramBuffer(verifier))
    fail(name, " is cut short or corrupt");
  const format::Program *stored = format::GetProgram(bytes.data());
  if (stored->version() > kProgramVersion)
    fail(name, " has format version ", stored->version(),
         ", and this memopt reads up to version ", kProgramVersion);
  Program program;
  stored->UnPackTo(&program);
  try {
    verifyProgram(program);
  } catch (const Error &error) {
    fail(name, " is corrupt: ", error.what());
  }
  return program;
}

Program loadProgram(const std::filesystem::path &path) {
  return parseProgram(MappedFile(path).text(), concat(path));
}

int64_t bytesOf(const Variable &variable) {
  return checkedProduct(countElements(variable.shape), sizeOf(variable.dtype));
}

int64_t bytesOf(const View &view) {
  return checkedProduct(countElements(view.shape), sizeOf(view.dtype));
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

const Launch &launchAt(const Entry &entry, size_t position) {
  return *entry.instructions[position]->operation.AsLaunch();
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

int64_t integerAttribute(const Launch &launch, std::string_view name) {
  const auto *attribute = findAttribute(launch, name);
  return attribute ? attribute->integer : 0;
}

double realAttribute(const Launch &launch, std::string_view name) {
  const auto *attribute = findAttribute(launch, name);
  return attribute ? attribute->real : 0;
}

std::vector<int64_t> findLastUses(const Entry &entry) {
  std::vector<int64_t> lastUses(entry.buffers.size(), -1);
  const int64_t end = std::ssize(entry.instructions);
  for (int64_t position = 0; position < end; ++position)
    for (const View *view : viewsOf(launchAt(entry, position)))
      if (view->buffer != kSequence)
        lastUses[view->buffer] = position;
  for (const auto &port : entry.outputs)
    lastUses[port->view->buffer] = end;
  return lastUses;
}

} // namespace memopt
