#include "memopt/Support/Target.h"

#include "BuiltInTargets.h"
#include "Fields.h"
#include "base/Error.h"
#include "base/Files.h"
#include "format/Program.h"
#include "memopt/Support/Limits.h"
#include "memopt/Support/LocalGpu.h"
#include "memopt/Support/Module.h"

#include "mlir/IR/Builders.h"
#include "llvm/Support/JSON.h"

using namespace mlir;

namespace memopt {
namespace {

/// Names the fields once, for JSON files and for module attributes.
template <typename Profile, typename Visitor>
void forEachField(Profile &target, const Visitor &visit) {
  visit("name", target.name);
  visit("architecture", target.architecture);
  visit("memory_bytes", target.memoryBytes);
  visit("shared_bytes", target.sharedBytes);
  visit("runtime_bytes", target.runtimeBytes);
  visit("startup_bytes", target.startupBytes);
  visit("bytes_per_launch", target.bytesPerLaunch);
  visit("half_flops", target.halfFlops);
  visit("single_flops", target.singleFlops);
  visit("bandwidth", target.bandwidth);
  visit("launch_seconds", target.launchSeconds);
  visit("host_bandwidth", target.hostBandwidth);
  if (!std::is_const_v<Profile> || target.duplexBandwidth > 0)
    visit("duplex_bandwidth", target.duplexBandwidth);
  visit("staged_bandwidth", target.stagedBandwidth);
  visit("host_bytes", target.hostBytes);
  visit("pinned_bytes", target.pinnedBytes);
  visit("nccl_bytes", target.ncclBytes);
  visit("peer_bandwidth", target.peerBandwidth);
  visit("peer_seconds", target.peerSeconds);
  visit("measured", target.isMeasured);
  visit("bf16", target.hasBf16);
  visit("cudnn_attention", target.hasCudnnAttention);
}

/// The bounds keep every size and time of a plan within 64 bits.
template <typename T>
void checkRange(StringRef key, const T &field) {
  if constexpr (std::is_same_v<T, double> || std::is_same_v<T, int64_t>) {
    std::pair<T, T> range;
    if constexpr (std::is_same_v<T, double>)
      range = key.ends_with("seconds") ? std::pair(1e-15, 1.0)
                                       : std::pair(1e6, 1e24);
    else
      range.second = key == "architecture"       ? 9999
                     : key == "bytes_per_launch" ? 1024 * kMiB
                                                 : limits::kBytes / 64;
    if (!(field >= range.first && field <= range.second))
      fail("the target's '", key.str(), "' must be from ", range.first, " to ",
           range.second, ", not ", field);
  }
}

[[noreturn]] void refuseType(StringRef key) {
  fail("the target's '", key.str(), "' has a wrong type");
}

Target parseProfile(StringRef text) {
  // The parser recurses, and a profile is one flat object.
  if (std::ssize(text) > kMiB ||
      text.count('[') + text.count('{') > limits::kNesting)
    fail("it is too long or nests too deep to be a target profile");
  auto parsed = llvm::json::parse(text);
  if (!parsed)
    fail("it is not JSON: ", toString(parsed.takeError()));
  llvm::json::Object *fields = parsed->getAsObject();
  if (!fields)
    fail("it is not a target profile: it holds no object");
  Target target;
  forEachField(target, [&](StringRef key, auto &field) {
    const llvm::json::Value *value = fields->get(key);
    if (!value)
      return;
    // LLVM would convert this one to an integer, which cannot hold it.
    if (value->getAsNumber() == 0x1p63)
      fail("the target's '", key.str(), "' is too large");
    if (llvm::json::Path::Root root; !fromJSON(*value, field, root))
      refuseType(key);
    checkRange(key, field);
    fields->erase(key);
  });
  if (!fields->empty())
    fail("a target profile has no field '", fields->begin()->first.str(), "'");
  cuda::refuseIfKepler("target's card", target.architecture);
  return target;
}

Target readProfile(const std::string &path) {
  const MappedFile file(path);
  try {
    return parseProfile(file.text());
  } catch (const Error &error) {
    fail("cannot read ", std::quoted(path), ": ", error.what());
  }
}

template <typename Kind>
Kind castField(StringRef key, Attribute attribute) {
  if (!isa<Kind>(attribute))
    refuseType(key);
  return cast<Kind>(attribute);
}

} // namespace

/// From the table of compute capabilities in CUDA's programming guide.
int64_t Target::getSharedBytes() const {
  if (sharedBytes > 0 || !isGpu())
    return sharedBytes;
  if (architecture == 90 || architecture == 100)
    return int64_t{227} * 1024;
  if (architecture >= 80)
    return int64_t{architecture == 80 ? 163 : 99} * 1024;
  return int64_t{architecture == 75 ? 64 : architecture >= 70 ? 96 : 48} * 1024;
}

/// Copying both ways at once takes 5% to 50% longer, by the machine.
double Target::getDuplexBandwidth() const {
  return duplexBandwidth > 0 ? std::min(duplexBandwidth, hostBandwidth)
                             : hostBandwidth / 1.3;
}

int64_t Target::overheadOf(int64_t launches, int64_t pinnedBytes) const {
  // A page table has 8 bytes for each page of 4 KiB.
  return launches * bytesPerLaunch + pinnedBytes / 512;
}

int64_t Target::runningBytes(int64_t plannedBytes) const {
  return isGpu() ? runtimeBytes + roundToPages(plannedBytes) : plannedBytes;
}

int64_t Target::plannedLimit(int64_t runningBytes) const {
  return isGpu() ? (runningBytes - runtimeBytes) / kPageBytes * kPageBytes
                 : runningBytes;
}

Target Target::find(const std::string &nameOrFile) {
  if (nameOrFile.empty())
    return describeLocalGpu();
  constexpr int64_t kK80 = 37;
  if (StringRef(nameOrFile).equals_insensitive("k80"))
    cuda::refuseIfKepler("K80", kK80);
  std::string names;
  for (const Target &builtIn : getBuiltInTargets()) {
    if (StringRef(nameOrFile).equals_insensitive(builtIn.name))
      return builtIn;
    names += (names.empty() ? "" : ", ") + builtIn.name;
  }
  if (!std::filesystem::exists(nameOrFile))
    fail("the target '", nameOrFile, "' is neither a file nor one of ", names);
  return readProfile(nameOrFile);
}

Target Target::of(ModuleOp module) {
  Target target;
  const Attribute all = module->getAttr(attributes::kTarget);
  if (!all)
    return target;
  const auto fields = castField<DictionaryAttr>(attributes::kTarget, all);
  forEachField(target, [&]<typename T>(StringRef key, T &field) {
    const Attribute value = fields.get(key);
    if (!value)
      return;
    if constexpr (std::is_same_v<T, std::string>)
      field = castField<StringAttr>(key, value).str();
    else if constexpr (std::is_same_v<T, double>)
      field = castField<FloatAttr>(key, value).getValueAsDouble();
    else if constexpr (std::is_same_v<T, bool>)
      field = castField<BoolAttr>(key, value).getValue();
    else
      field = static_cast<int64_t>(
          castField<IntegerAttr>(key, value).getValue().getLimitedValue());
    checkRange(key, field);
  });
  return target;
}

void Target::attachTo(ModuleOp module) const {
  FieldWriter fields(module.getContext());
  forEachField(*this, std::ref(fields));
  module->setAttr(attributes::kTarget, fields.finish());
}

} // namespace memopt
