// RUN: memopt-opt %s --memopt-derive-entries --memopt-differentiate-loss --memopt-split-batch=count=4 | FileCheck %s

// Training takes the moments of the whole batch, so it is not split.
// CHECK-LABEL: graph.entry @train
// CHECK-NOT: graph.loop
// CHECK: graph.moments
// CHECK-NOT: graph.loop
// CHECK: graph.assign @mean
// CHECK-NOT: graph.loop
// Evaluation reads the running statistics and leaves them alone, so it is.
// CHECK-LABEL: graph.entry @evaluate
// CHECK-NOT: graph.moments
// CHECK: graph.loop
// CHECK: graph.batch_norm {{.*}} {epsilon = 1.000000e+00 : f64} : (tensor<2x3xf32>
// CHECK-NOT: graph.assign
!rows = tensor<8x3xf32>
!each = tensor<3xf32>
graph.variable trained @w : tensor<3x3xf32>
graph.variable buffer @mean : !each
graph.entry @main {
  %x = graph.input "x" : !rows
  %w = graph.read @w : tensor<3x3xf32>
  %running = graph.read @mean : !each
  %one = graph.constant dense<1.0> : !each
  %y = graph.matmul %x, %w : (!rows, tensor<3x3xf32>) -> !rows
  %moments = graph.moments %y : (!rows) -> tensor<2x3xf32>
  %first = graph.slice %moments {axis = 0, start = 0} : (tensor<2x3xf32>) -> tensor<1x3xf32>
  %mean = graph.reshape %first : (tensor<1x3xf32>) -> !each
  graph.assign @mean, %mean : !each
  %z = graph.batch_norm %y, %one, %one, %mean, %one, %running, %one {epsilon = 1.0, of_batch}
      : (!rows, !each, !each, !each, !each, !each, !each) -> !rows
  %loss = graph.reduce sum %z : (!rows) -> tensor<1x1xf32>
  graph.output "loss" %loss : tensor<1x1xf32>
}
