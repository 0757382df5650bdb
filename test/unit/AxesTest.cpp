// Runs each op whole and in two parts along every axis that it offers, and
// compares the two on the CPU back end.

#include "executor/Backend.h"
#include "memopt/Codegen/ProgramWriter.h"
#include "memopt/Dialect/Graph/Builder.h"
#include "memopt/Driver/Pipeline.h"
#include "weights/Weights.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"

#include <gtest/gtest.h>

using namespace mlir;

namespace memopt::graph {
namespace {

// The gradient pass adds the ops that only gradients have.
constexpr llvm::StringLiteral kModel = R"(
!x = tensor<4x6x8xf32>
!rows = tensor<24x8xf32>
!heads = tensor<4x6x4x2xf32>
!state = tensor<2x6x4xf32>
!gates = tensor<4x6x4xf32>
!memory = tensor<4x4x2x2xf32>
!keys = tensor<4x6x2x2xf32>
graph.variable trained @table : tensor<30x8xf32>
graph.variable trained @matrix : tensor<8x8xf32>
graph.variable trained @filter : tensor<8x3x4xf32>
graph.variable trained @gates : tensor<448xf32>
graph.variable trained @experts : tensor<3x8x8xf32>
graph.entry @train {
  %table = graph.read @table : tensor<30x8xf32>
  %matrix = graph.read @matrix : tensor<8x8xf32>
  %ids = graph.iota : tensor<4x6xi64>
  %index = graph.iota : tensor<4x6x8xi64>
  %a = graph.gather %table, %ids {axis = 0} : (tensor<30x8xf32>, tensor<4x6xi64>) -> !x
  %b = graph.layer_norm %a, %a, %a {epsilon = 1.0e-5} : (!x, !x, !x) -> !x
  %c = graph.dropout %b, %index {ratio = 0.5, stream = 0} : (!x, tensor<4x6x8xi64>) -> !x
  %d = graph.reshape %c : (!x) -> !rows
  %first = graph.slice %matrix {axis = 0, start = 1} : (tensor<8x8xf32>) -> tensor<1x8xf32>
  %bias = graph.reshape %first : (tensor<1x8xf32>) -> tensor<8xf32>
  %e = graph.matmul %d, %matrix, %bias : (!rows, tensor<8x8xf32>, tensor<8xf32>) -> !rows
  %added = graph.matmul %d, %matrix, %e : (!rows, tensor<8x8xf32>, !rows) -> !rows
  %turned = graph.rotary %added, %d, %d : (!rows, !rows, !rows) -> !rows
  %q = graph.reshape %turned : (!rows) -> !heads
  %k = graph.slice %q {axis = 2, start = 1} : (!heads) -> !keys
  %steps = graph.iota : tensor<4x4x1x6xi64>
  %shifts = graph.map sin %steps : (tensor<4x4x1x6xi64>) -> tensor<4x4x1x6xf32>
  %mask = graph.broadcast %shifts : (tensor<4x4x1x6xf32>) -> tensor<4x4x6x6xf32>
  %random = graph.iota : tensor<4x4xi64>
  %f, %sums = graph.attention %q, %k, %k bias %mask random %random
      {scale = 9.0, causal, dropout = 0.25}
      : (!heads, !keys, !keys, tensor<4x4x6x6xf32>, tensor<4x4xi64>) -> (!heads, tensor<4x4x6xf32>)
  %g = graph.reshape %f : (!heads) -> !x
  %gate = graph.slice %g {axis = 2, start = 3} : (!x) -> !gates
  %square = graph.slice %q {axis = 1, start = 0} : (!heads) -> tensor<4x2x4x2xf32>
  %memory = graph.reshape %square : (tensor<4x2x4x2xf32>) -> !memory
  %read, %left = graph.linear_attention %k, %k, %f, %gate, %gate, %memory {scale = 0.5, delta}
      : (!keys, !keys, !heads, !gates, !gates, !memory) -> (!heads, !memory)
  %joined = graph.reshape %read : (!heads) -> !x
  %taps = graph.slice %matrix {axis = 1, start = 0} : (tensor<8x8xf32>) -> tensor<8x4xf32>
  %positions = graph.map copy %ids : (tensor<4x6xi64>) -> tensor<4x6xi32>
  %mixed = graph.causal_convolution %g, %taps, %bias, %positions {silu}
      : (!x, tensor<8x4xf32>, tensor<8xf32>, tensor<4x6xi32>) -> !x
  %scanned = graph.selective_scan %mixed, %joined, %gate, %gate, %taps, %positions
      : (!x, !x, !gates, !gates, tensor<8x4xf32>, tensor<4x6xi32>) -> !x
  %both = graph.map add %g, %scanned : (!x, !x) -> !x
  %h = graph.cumsum %both : (!x) -> !x
  %filter = graph.read @filter : tensor<8x3x4xf32>
  %slid = graph.convolution %h, %filter, %bias
      {strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 1>, groups = 2}
      : (!x, tensor<8x3x4xf32>, tensor<8xf32>) -> !x
  %pooled, %choices = graph.pool %slid
      {window = array<i64: 3>, strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 1>}
      : (!x) -> (!x, tensor<4x6x8xi8>)
  %normed = graph.batch_norm %pooled, %bias, %bias, %bias, %bias {epsilon = 1.0}
      : (!x, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) -> !x
  %gates = graph.read @gates : tensor<448xf32>
  %corner = graph.slice %normed {axis = 2, start = 0} : (!x) -> tensor<4x6x4xf32>
  %state = graph.slice %corner {axis = 0, start = 0} : (tensor<4x6x4xf32>) -> !state
  %recalled, %reserve, %last = graph.recurrence lstm %normed, %gates, %state, %state
      : (!x, tensor<448xf32>, !state, !state) -> (!x, tensor<6x160xf32>, !state)
  %order = graph.sort %recalled {descending} : (!x) -> tensor<4x6x8xi64>
  %stack = graph.read @experts : tensor<3x8x8xf32>
  %four = graph.constant dense<4> : tensor<4x6xi64>
  %picks = graph.map rem %ids, %four : (tensor<4x6xi64>, tensor<4x6xi64>) -> tensor<4x6xi64>
  %routed = graph.expert_matmul %recalled, %stack, %picks {experts = 3}
      : (!x, tensor<3x8x8xf32>, tensor<4x6xi64>) -> !x
  %i = graph.softmax %routed : (!x) -> !x
  %ranks = graph.map sin %order : (tensor<4x6x8xi64>) -> !x
  %j = graph.concat %i, %ranks, %b {axis = 2} : (!x, !x, !x) -> tensor<4x6x24xf32>
  %l = graph.cross_entropy %j, %ids {ignored = 3} : (tensor<4x6x24xf32>, tensor<4x6xi64>) -> tensor<4x6xf32>
  %m = graph.reduce max %l : (tensor<4x6xf32>) -> tensor<4x1xf32>
  %n = graph.reduce sum %m : (tensor<4x1xf32>) -> tensor<1x1xf32>
  %wide = graph.iota : tensor<16x16xi64>
  %narrow = graph.map sin %wide : (tensor<16x16xi64>) -> tensor<16x16xbf16>
  %codes = graph.map fp8_code %narrow : (tensor<16x16xbf16>) -> tensor<16x16xui8>
  %scales = graph.reduce max %narrow : (tensor<16x16xbf16>) -> tensor<16x1xf32>
  %scale = graph.constant dense<0.5> : tensor<1xf32>
  %rounded = graph.fp8_matmul %codes, %codes, %scale, %narrow
      : (tensor<16x16xui8>, tensor<16x16xui8>, tensor<1xf32>, tensor<16x16xbf16>) -> tensor<16x16xbf16>
  %peaks = graph.reduce max %rounded : (tensor<16x16xbf16>) -> tensor<16x1xbf16>
  %scaled = graph.map mul %peaks, %scales : (tensor<16x1xbf16>, tensor<16x1xf32>) -> tensor<16x1xf32>
  %peak = graph.reduce max %scaled : (tensor<16x1xf32>) -> tensor<1x1xf32>
  %total = graph.map add %n, %peak : (tensor<1x1xf32>, tensor<1x1xf32>) -> tensor<1x1xf32>
  %loss = graph.reshape %total : (tensor<1x1xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
})";

/// Adds two outputs for each result: the whole, and the parts put together.
void addComparison(Builder &b, Sliceable op, const LoopAxis &axis) {
  SmallVector<Operation *> parts;
  for (const int64_t part : {0, 1}) {
    SmallVector<Value> operands;
    for (const auto [operand, cut] :
         llvm::zip_equal(op->getOperands(), axis.operands)) {
      const int64_t length =
          cut == LoopAxis::kNone ? 0 : shapeOf(operand)[cut] / 2;
      operands.push_back(length ? b.slice(operand, cut, part * length, length)
                                : operand);
    }
    parts.push_back(op.buildSlice(b, axis, 2, operands));
  }
  for (const auto [index, cut] : llvm::enumerate(axis.results)) {
    const Value front = parts[0]->getResult(index);
    const Value back = parts[1]->getResult(index);
    const Value joined = cut == LoopAxis::kNone ? b.add(front, back)
                                                : b.concat({front, back}, cut);
    for (const Value value : {Value(op->getResult(index)), joined})
      b.make<OutputOp>(op->getName().getStringRef(),
                       b.cast(value, b.getF32Type()));
  }
}

std::vector<float> readOutput(Backend &backend, const Entry &entry,
                              size_t index) {
  const View &view = *entry.outputs[index]->view;
  std::vector<float> values(productOf(view.shape));
  backend.read(backend.addressOf(entry, view),
               std::as_writable_bytes(std::span(values)));
  return values;
}

TEST(LoopAxes, PartsGiveTheWhole) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  context.loadDialect<GraphDialect>();
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(kModel, &context);
  ASSERT_TRUE(module);
  PassManager before(&context);
  before.addPass(createSetTarget({"cpu"}));
  before.addPass(createDifferentiateLoss());
  ASSERT_TRUE(succeeded(before.run(*module)));

  EntryOp entry = *module->getOps<EntryOp>().begin();
  Builder b(OpBuilder::atBlockEnd(entry.getBody()), entry.getLoc());
  DenseSet<OperationName> covered;
  for (Sliceable op : llvm::to_vector(entry.getOps<Sliceable>())) {
    for (const LoopAxis &axis : op.getLoopAxes()) {
      if (axis.extent % 2 != 0)
        continue;
      addComparison(b, op, axis);
      covered.insert(op->getName());
    }
  }
  for (const RegisteredOperationName name : context.getRegisteredOperations())
    EXPECT_EQ(name.hasInterface<Sliceable>(), covered.contains(name))
        << name.getStringRef().str();
  for (GradientOp gradient : llvm::to_vector(entry.getOps<GradientOp>()))
    gradient.erase();

  PassManager after(&context);
  after.addPass(createDecomposeComposites());
  addLayoutPasses(after);
  after.addPass(createFuseRegions());
  after.addPass(createShareBuffers());
  after.addPass(createVerifyPlan());
  ASSERT_TRUE(succeeded(after.run(*module)));

  const Program program = buildProgram(*module);
  const Entry &compiled = *program.entries[0];
  Peers alone;
  const auto backend = createCpuBackend(program, alone);
  WeightSource weights(program, {.source = "random"});
  initializeVariables(*backend, program, weights);
  backend->run(compiled, {});
  for (size_t index = 1; index < compiled.outputs.size(); index += 2) {
    const std::vector<float> whole = readOutput(*backend, compiled, index);
    const std::vector<float> joined = readOutput(*backend, compiled, index + 1);
    ASSERT_EQ(whole.size(), joined.size());
    for (const auto [expected, actual] : llvm::zip(whole, joined))
      ASSERT_NEAR(actual, expected, 1e-6 + 1e-5 * std::abs(expected))
          << compiled.outputs[index]->name;
  }
}

} // namespace
} // namespace memopt::graph
