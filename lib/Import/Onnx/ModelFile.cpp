#include "ModelFile.h"

#include "Import/Common/OpLimits.h"
#include "WireFormat.h"
#include "base/Error.h"
#include "memopt/Support/Limits.h"

using namespace mlir;

namespace memopt::import {
namespace {

using onnx::TensorProto;

[[noreturn]] void refuseData(const TensorProto &tensor) {
  fail("the data of the tensor '", tensor.name(), "' does not match its shape ",
       describeShape(shapeOf(tensor)), " and its type");
}

int64_t byteSizeOf(const TensorProto &tensor) {
  checkShape(shapeOf(tensor));
  return checkedProduct(countElements(shapeOf(tensor)),
                        sizeOf(toDType(tensor.data_type())));
}

graph::Numbers decode(const void *data, DType dtype, int64_t stride,
                      int64_t count) {
  const auto through = [&]<typename Wide>(Wide, DType wide) {
    std::vector<Wide> values(count);
    if (count > 0)
      convert(data, dtype, stride, values.data(), wide, count);
    return graph::Numbers(values.begin(), values.end());
  };
  if (dtype == DType::U64)
    return through(uint64_t{}, DType::U64);
  return isFloat(dtype) ? through(double{}, DType::F64)
                        : through(int64_t{}, DType::I64);
}

/// After a link, ".." leads to the parent of its target.
std::filesystem::path makeAbsolute(const std::filesystem::path &given) {
  const std::filesystem::path whole = absolute(given);
  return llvm::is_contained(whole, "..")
             ? canonical(whole.parent_path()) / whole.filename()
             : whole.lexically_normal();
}

} // namespace

ModelFile::ModelFile(const std::filesystem::path &given)
    : file(given), path(makeAbsolute(given)) {
  using onnx::ModelProto;
  try {
    if (file.text().size() > INT_MAX)
      fail("it is larger than the 2 GiB that ONNX allows; save its weights as "
           "external data");
    checkCounts(file.text());
    mergeExcept(file.text(), proto, [&](int field, std::string_view bytes) {
      if (field == ModelProto::kGraphFieldNumber)
        parseGraph(bytes);
      // Nothing reads the last two. A call of a function is an unknown op.
      return field == ModelProto::kGraphFieldNumber ||
             field == ModelProto::kFunctionsFieldNumber ||
             field == ModelProto::kTrainingInfoFieldNumber;
    });
    if (!proto.has_graph() || proto.opset_import().empty())
      throw Corrupt();
  } catch (const Corrupt &) {
    fail(given, " is not an ONNX model, or is cut short or corrupt");
  } catch (const Error &error) {
    fail("cannot import ", given, ": ", error.what());
  }
}

void ModelFile::parseGraph(std::string_view bytes) {
  mergeExcept(bytes, *proto.mutable_graph(),
              [&](int field, std::string_view inner) {
                if (field == onnx::GraphProto::kInitializerFieldNumber)
                  parseInitializer(inner);
                return field == onnx::GraphProto::kInitializerFieldNumber;
              });
}

void ModelFile::parseInitializer(std::string_view bytes) {
  TensorProto &tensor = *proto.mutable_graph()->add_initializer();
  std::optional<std::string_view> data;
  std::optional<DType> listed;
  mergeExcept(bytes, tensor, [&](int field, std::string_view inner) {
    // Packed floats are stored just as raw data is.
    if (field == TensorProto::kFloatDataFieldNumber)
      listed = DType::F32;
    else if (field == TensorProto::kDoubleDataFieldNumber)
      listed = DType::F64;
    else if (field != TensorProto::kRawDataFieldNumber)
      return false;
    data = inner;
    return true;
  });
  if (!data || tensor.data_location() == TensorProto::EXTERNAL)
    return;
  if (std::ssize(*data) != byteSizeOf(tensor) ||
      (listed && *listed != toDType(tensor.data_type())))
    refuseData(tensor);
  embeddedOffsets[&tensor] = data->data() - file.text().data();
}

int64_t ModelFile::opset() const {
  int64_t highest = 0;
  for (const auto &set : proto.opset_import())
    if (set.domain().empty() || set.domain() == "ai.onnx")
      highest = std::max(highest, set.version());
  return highest;
}

std::optional<Placement> ModelFile::locate(const TensorProto &tensor) const {
  if (const auto found = embeddedOffsets.find(&tensor);
      found != embeddedOffsets.end())
    return Placement{
        path, found->second,
        fingerprintOf(file.bytes().subspan(found->second, byteSizeOf(tensor)))};
  if (tensor.data_location() != TensorProto::EXTERNAL)
    return std::nullopt;

  Placement placement;
  std::filesystem::path location;
  for (const auto &entry : tensor.external_data()) {
    if (entry.key() == "location")
      location = std::filesystem::path(entry.value()).lexically_normal();
    if (entry.key() == "offset" &&
        (StringRef(entry.value()).getAsInteger(10, placement.offset) ||
         placement.offset < 0))
      fail("the offset of '", tensor.name(), "' is not a number of bytes");
    if (int64_t length = 0;
        entry.key() == "length" &&
        (StringRef(entry.value()).getAsInteger(10, length) ||
         length != byteSizeOf(tensor)))
      refuseData(tensor);
  }
  placement.file = findBeside(path, location);
  if (std::filesystem::exists(placement.file))
    placement.fingerprint =
        fingerprintOf(MappedFile(placement.file)
                          .range(placement.offset, byteSizeOf(tensor),
                                 "'" + tensor.name() + "'"));
  return placement;
}

bool ModelFile::isReadable(const TensorProto &tensor) const {
  const std::optional<Placement> placement = locate(tensor);
  return !placement || placement->fingerprint != 0;
}

graph::Numbers ModelFile::read(const TensorProto &tensor) const {
  const DType dtype = toDType(tensor.data_type());
  const int64_t count = countElements(shapeOf(tensor));
  if (count > limits::kAllFoldedElements)
    fail("the constant '", tensor.name(),
         "' has more elements than the limit of ", limits::kAllFoldedElements);
  if (const std::optional<Placement> placement = locate(tensor)) {
    const MappedFile data(placement->file);
    return decode(data.range(placement->offset, byteSizeOf(tensor),
                             "'" + tensor.name() + "'")
                      .data(),
                  dtype, 1, count);
  }
  if (std::ssize(tensor.raw_data()) == byteSizeOf(tensor))
    return decode(tensor.raw_data().data(), dtype, 1, count);
  if (dtype == DType::F32 && tensor.float_data_size() == count)
    return {tensor.float_data().begin(), tensor.float_data().end()};
  if (dtype == DType::F64 && tensor.double_data_size() == count)
    return {tensor.double_data().begin(), tensor.double_data().end()};
  if (dtype == DType::I64 && tensor.int64_data_size() == count)
    return {tensor.int64_data().begin(), tensor.int64_data().end()};
  if (isUnsigned(dtype) && tensor.uint64_data_size() == count)
    return {tensor.uint64_data().begin(), tensor.uint64_data().end()};
  // Each narrower element has the low bytes of an int32.
  if (sizeOf(dtype) <= 4 && tensor.int32_data_size() == count)
    return decode(tensor.int32_data().data(), dtype, 4 / sizeOf(dtype), count);
  refuseData(tensor);
}

DType toDType(int64_t onnxType) {
  static const std::map<int64_t, DType> types = {
      {TensorProto::FLOAT, DType::F32},   {TensorProto::BFLOAT16, DType::BF16},
      {TensorProto::FLOAT16, DType::F16}, {TensorProto::DOUBLE, DType::F64},
      {TensorProto::INT64, DType::I64},   {TensorProto::INT32, DType::I32},
      {TensorProto::INT16, DType::I16},   {TensorProto::INT8, DType::I8},
      {TensorProto::UINT8, DType::U8},    {TensorProto::BOOL, DType::Bool},
      {TensorProto::UINT16, DType::U16},  {TensorProto::UINT32, DType::U32},
      {TensorProto::UINT64, DType::U64}};
  const auto found = types.find(onnxType);
  if (onnxType < 0 || onnxType > TensorProto::DataType_MAX)
    fail("ONNX has no element type ", onnxType);
  if (found == types.end())
    fail("the element type ",
         onnx::TensorProto_DataType_Name(static_cast<int>(onnxType)), " (",
         onnxType, ") is not supported");
  return found->second;
}

Type toIrType(int64_t onnxType, MLIRContext *context) {
  const DType dtype = toDType(onnxType);
  return toElementType(isFloat(dtype) ? DType::F32 : dtype, context);
}

} // namespace memopt::import
